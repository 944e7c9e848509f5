// For more candidates than a block can list. One read of the row, which a crew shares, counts and
// weighs them by bins. Each cut then lists only the bin in which it falls.
//
// How the bins are chosen changes the speed and never a token.

#define WEIGHTLESS_EXPONENT (WEIGHT_BITS + 1.0f)
#define TWO_BINADES (2u << MANTISSA_WIDTH)
#define LAST_BIN (BINS - 1)

// The bins run down from the best token, and the last takes all that is left above `floor`.
// They are `width` apart in value. If the values are so close that many may be tied, that is 0,
// and they are 2^shift apart in rank.
typedef struct {
  u64 floor;
  float width;
  u32 shift;
} Bins;

// Exact for a power of two, and otherwise up to an eighth too large.
FN float reciprocal(float value) { return FLOAT_OF(2 * ONE_BITS - BITS_OF(value)); }

// This thread's part of LIST_SIZE raw logits, from all over a row that has more.
FN Amounts sampled_ranks(const Row *row) {
  u32 first = THREAD * (row->vocab / PER_LANE) / THREADS * PER_LANE;
  Values values = unpack(fetch_logits(row, first));
  Amounts ranks;
  EACH(j) ranks.at[j] = rank_of(key_of(values.at[j]), first + j);
  return ranks;
}

// Whether the tokens at or above `floor` would overflow the list, or come near it.
FN bool looks_too_many(const Picking *p, u64 floor) {
  Amounts ranks = sampled_ranks(&p->row);
  u32 reaching = 0;
  EACH(j) reaching += ranks.at[j] >= floor;
  return block_sum(p->exchange, reaching) * p->row.vocab > LIST_SIZE * LIST_SIZE / 5 * 4;
}

// They span the sample. Tokens that weigh nothing are left out.
FN Bins choose_bins(const Picking *p) {
  const Row *row = &p->row;
  float top = value_of(p->best), weightless = top - WEIGHTLESS_EXPONENT * reciprocal(row->scale);
  Bins bins = {larger64(rank_of(key_of(weightless), LAST_ID), LOWEST_RANK), 0.0f, 0};
  u64 lowest = ~(u64)0;
  Amounts ranks = sampled_ranks(row);
  EACH(j) if (ranks.at[j] >= bins.floor) lowest = smaller64(lowest, ranks.at[j]);
  lowest = ~block_max(p->exchange, ~lowest);
  if (lowest >= p->best) lowest = bins.floor;
  bins.shift = bin_shift(p->best - lowest);
  if ((p->best - lowest) >> 32 >= TWO_BINADES) {
    float width = fmax(top - value_of(lowest), TINY) * (2.0f / BINS);
    bins.width = FLOAT_OF(BITS_OF(width) & EXPONENT_BITS);  // so that every edge is exact
  }
  return bins;
}

// The first bin's lowest value, in widths.
FN i32 top_level(const Picking *p, Bins bins) {
  return (i32)(value_of(p->best) * reciprocal(bins.width));
}

FN u32 bin_of(const Picking *p, Bins bins, u64 rank) {
  if (bins.width == 0.0f) return (u32)smaller64((p->best - rank) >> bins.shift, LAST_BIN);
  i32 top = top_level(p, bins);
  float value = fmax(value_of(rank), (float)(top - (i32)LAST_BIN) * bins.width);
  i32 level = (i32)(value * reciprocal(bins.width));
  return (u32)(top - level) + (value < (float)level * bins.width);
}

FN u64 bin_floor(const Picking *p, Bins bins, u32 bin) {
  if (bin == LAST_BIN) return bins.floor;
  if (bins.width == 0.0f)
    return p->best - smaller64(((u64)(bin + 1) << bins.shift) - 1, p->best - bins.floor);
  float edge = (float)(top_level(p, bins) - (i32)bin) * bins.width;
  return larger64(rank_of(key_of(edge), LAST_ID), bins.floor);
}

// Of some tokens.
typedef struct {
  u64 mass;
  u32 count;
} Total;

FN void add_total(LOCAL Block *block, u32 bin, Total total) {
  ADD_LOCAL(&block->bin_counts[bin], total.count);
  add_to_bin(block, bin, total.mass);
}

// A thread adds a run of tokens in one bin at once, so that ties do not queue up for it.
FN void bin_live_chunks(const Picking *p, Bins bins) {
  Total run = {0, 0};
  u32 run_bin = 0;
  Walk walk = walk_from(p, 0);
  ROLLED while (walk.chunk < p->row.chunks) {
    u32 chunk = walk.chunk;
    Values values = read_on(p, &walk);
    EACH(j) {
      u64 rank = rank_at(values, chunk, j);
      if (rank < bins.floor) continue;
      u32 bin = bin_of(p, bins, rank);
      if (bin != run_bin && run.count) add_total(p->block, run_bin, run), run.mass = run.count = 0;
      run_bin = bin, run.mass += weight_of(p, rank), run.count++;
    }
  }
  if (run.count) add_total(p->block, run_bin, run);
}

// Each thread keeps its own bins, since `find` needs the block's.
typedef struct {
  Bins bins;
  Total own[OWN_BINS];
  Stretch masses, counts;
} Histogram;

// A crew's blocks add their bins to common ones, and the block that goes on takes those over.
FN void join_bins(Picking *p, Total *own) {
  GLOBAL CommonBins *common = p->common_bins;
  EACH_OWN_BIN(bin) {
    Total total = own[bin % OWN_BINS];
    if (total.count == 0) continue;
    u32 low = (u32)total.mass;
    ADD_GLOBAL(&common->counts[bin], total.count);
    u32 carry = ADD_GLOBAL(&common->low[bin], low) + low < low;
    ADD_GLOBAL(&common->high[bin], (u32)(total.mass >> 32) + carry);
  }
  regroup(p);
  if (p->crew == 0) return;
  EACH_OWN_BIN(bin) {
    Total total = {(u64)common->high[bin] << 32 | common->low[bin], common->counts[bin]};
    own[bin % OWN_BINS] = total;
    common->counts[bin] = common->low[bin] = common->high[bin] = 0;
  }
}

FN void take_histogram(Picking *p, Histogram *histogram) {
  LOCAL Block *block = p->block;
  histogram->bins = choose_bins(p);
  EACH_OWN_BIN(bin) block->bin_counts[bin] = block->bins_low[bin] = block->bins_high[bin] = 0;
  empty_lists(p);
  find_live_chunks(p, histogram->bins.floor);
  disband_unless_needed(p);
  if (p->crew == 0) return;
  prepare_fractions(p, 0);
  bin_live_chunks(p, histogram->bins);
  BARRIER();  // the bins are full
  EACH_OWN_BIN(bin) {
    Total total = {bin_amount(p, bin), block->bin_counts[bin]};
    histogram->own[bin % OWN_BINS] = total;
  }
  if (p->crew > 1) join_bins(p, histogram->own);
  if (p->crew == 0) return;
  Total own = {0, 0};
  EACH_OWN_BIN(bin) {
    own.mass += histogram->own[bin % OWN_BINS].mass;
    own.count += histogram->own[bin % OWN_BINS].count;
  }
  histogram->masses = block_scan(p->exchange, own.mass);
  histogram->counts = block_scan(p->exchange, own.count);
}

// How a cut is given: by a point on the tokens' counts or masses, best first, or by a rank.
#define BY_COUNT 0
#define BY_MASS 1
#define BY_RANK 2

// Makes `pool` the bin in which a cut falls. Returns what ranks ahead of it.
FN Total open_bin(Picking *p, const Histogram *histogram, Pool *pool, u32 by, u64 point) {
  if (by == BY_RANK) point = bin_of(p, histogram->bins, point);
  Total before = {histogram->masses.before, (u32)histogram->counts.before};
  u32 found = BINS;
  EACH_OWN_BIN(bin) {
    Total own = histogram->own[bin % OWN_BINS];
    bool is_it = by == BY_COUNT  ? covers(before.count, own.count, point)
                 : by == BY_MASS ? covers(before.mass, own.mass, point)
                                 : bin == point;
    if (is_it) found = smaller(found, bin);
    if (found == BINS) before.mass += own.mass, before.count += own.count;
  }
  Pair shared = broadcast(p->exchange, found < BINS, before.mass, (u64)found << 32 | before.count);
  u32 bin = (u32)(shared.second >> 32);
  u64 ceiling = bin ? bin_floor(p, histogram->bins, bin - 1) : p->best + 1;
  if (ceiling != pool->ceiling) {
    empty_lists(p);
    *pool = gather(p, bin_floor(p, histogram->bins, bin), ceiling);
  }
  Total ahead = {shared.first, (u32)shared.second};
  return ahead;
}
