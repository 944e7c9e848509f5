// For more candidates than a block can list. One read of the row, which a crew shares, counts and
// weighs them by bins. Only the bins in which the cuts fall are then listed.
//
// How the bins are chosen changes the speed and never a token.

#define WEIGHTLESS_EXPONENT (WEIGHT_BITS + 1.0f)
#define TWO_BINADES (2u << MANTISSA_WIDTH)
#define LAST_BIN (BINS - 1)
#define BISECTIONS 6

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

// About how many of the row's tokens are at or above `floor`.
FN u64 likely_count(const Picking *p, Amounts sample, u64 floor) {
  u32 reaching = 0;
  EACH(j) reaching += sample.at[j] >= floor;
  return block_sum(p->exchange, reaching) * p->row.vocab / LIST_SIZE;
}

// Tokens below it weigh nothing.
FN u64 weight_floor(const Picking *p) {
  float weightless = value_of(p->best) - WEIGHTLESS_EXPONENT * reciprocal(p->row.scale);
  return larger64(rank_of(key_of(weightless), LAST_ID), LOWEST_RANK);
}

// They span the sample. If they `narrow`, they leave out tokens that are very likely beyond the
// first k.
FN Bins choose_bins(const Picking *p, bool narrow) {
  Amounts sample = sampled_ranks(&p->row);
  Bins bins = {weight_floor(p), 0.0f, 0};
  u64 lowest = ~(u64)0;
  EACH(j) if (sample.at[j] >= bins.floor) lowest = smaller64(lowest, sample.at[j]);
  lowest = ~block_max(p->exchange, ~lowest);
  if (lowest >= p->best) lowest = bins.floor;
  bins.shift = bin_shift(p->best - lowest);
  if ((p->best - lowest) >> 32 < TWO_BINADES) return bins;

  u32 k = p->row.record->top_k, enough = k + k / 4 + 16 * p->row.vocab / LIST_SIZE;
  float top = value_of(p->best), low = value_of(lowest), step = top - low;
  ROLLED for (u32 left = narrow ? BISECTIONS : 0; left; left--) {
    step *= 0.5f;
    u64 floor = larger64(rank_of(key_of(low + step), LAST_ID), bins.floor);
    if (likely_count(p, sample, floor) >= enough) low += step, bins.floor = floor;
  }
  float width = fmax(top - low, TINY) * (2.0f / BINS);
  bins.width = FLOAT_OF(BITS_OF(width) & EXPONENT_BITS);  // so that every edge is exact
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

// The lowest rank that is too high for `bin`, and so the floor of the one before.
FN u64 bin_ceiling(const Picking *p, u32 bin) {
  Bins bins = p->block->bins;
  if (bin == 0) return p->best + 1;
  if (bin == BINS) return bins.floor;
  if (bins.width == 0.0f)
    return p->best - smaller64(((u64)bin << bins.shift) - 1, p->best - bins.floor);
  float edge = (float)(top_level(p, bins) + 1 - (i32)bin) * bins.width;
  return larger64(rank_of(key_of(edge), LAST_ID), bins.floor);
}

FN void add_run(LOCAL Block *block, u32 bin, u32 count, u64 mass) {
  ADD_LOCAL(&block->amounts.low[bin], count);
  add_to_bin(&block->masses, bin, mass);
}

// A thread adds a run of tokens in one bin at once, so that ties do not queue up for it.
FN void bin_live_chunks(const Picking *p, Bins bins) {
  float least = threshold_of((u32)(bins.floor >> 32));  // the floor never parts ties
  Walk walk = walk_from(p, 0);
  ROLLED while (walk.chunk < p->row.chunks) {
    u32 chunk = walk.chunk, run_bin = 0, count = 0;
    u64 mass = 0;
    Values values = read_on(p, &walk);
    EACH_OCTET(j) {
      u32 pending = 0;
      EACH_OF_8(i) pending |= values.at[j + i] >= least ? 1u << i : 0;
      ROLLED for (; pending; pending &= pending - 1) {
        u64 rank = first_pending(values.at + j, first_token(chunk) + j, pending);
        u32 bin = bin_of(p, bins, rank);
        if (bin != run_bin && count) add_run(p->block, run_bin, count, mass), mass = count = 0;
        run_bin = bin, mass += weight_of(p, rank), count++;
      }
    }
    if (count) add_run(p->block, run_bin, count, mass);
  }
}

// A crew's blocks add their bins to common ones, and the block that goes on takes those over.
FN void join_bins(Picking *p) {
  LOCAL Block *block = p->block;
  GLOBAL CommonBins *common = p->common_bins;
  EACH_OWN_BIN(bin) {
    u32 count = block->amounts.low[bin], low = block->masses.low[bin];
    if (count == 0) continue;
    ADD_GLOBAL(&common->counts[bin], count);
    u32 carry = ADD_GLOBAL(&common->masses.low[bin], low) + low < low;
    ADD_GLOBAL(&common->masses.high[bin], block->masses.high[bin] + carry);
  }
  regroup(p);
  if (p->crew == 0) return;
  EACH_OWN_BIN(bin) {
    block->amounts.low[bin] = common->counts[bin];
    block->masses.low[bin] = common->masses.low[bin];
    block->masses.high[bin] = common->masses.high[bin];
    common->counts[bin] = common->masses.low[bin] = common->masses.high[bin] = 0;
  }
}

FN void accumulate(const Picking *p, LOCAL Sums *sums) {
  u64 own = 0;
  EACH_OWN_BIN(bin) own += in_bin(sums, bin);
  u64 running = block_scan(p->exchange, own).before;
  EACH_OWN_BIN(bin) set_bin(sums, bin, running += in_bin(sums, bin));
}

// Leaves the block's `bins`, and running sums of their `masses` and, in `amounts`, their counts.
FN void fill_histogram(Picking *p, Bins bins) {
  LOCAL Block *block = p->block;
  if (THREAD == 0) block->bins = bins;
  EACH_OWN_BIN(bin) set_bin(&block->masses, bin, 0), set_bin(&block->amounts, bin, 0);
  empty_lists(p);
  find_live_chunks(p, bins.floor);
  disband_unless_needed(p);
  if (p->crew == 0) return;
  prepare_fractions(p, 0);
  bin_live_chunks(p, bins);
  BARRIER();  // the bins are full
  if (p->crew > 1) join_bins(p);
  if (p->crew == 0) return;
  accumulate(p, &block->masses);
  accumulate(p, &block->amounts);
  BARRIER();  // the sums are written
}

FN u64 before_bin(LOCAL const Sums *running, u32 bin) { return bin ? in_bin(running, bin - 1) : 0; }

FN bool holds_more_than_k(const Picking *p) {
  return before_bin(&p->block->amounts, BINS) > p->row.record->top_k;
}

// The sample is raw, so under a mask it tells nothing about k.
FN void take_histogram(Picking *p) {
  ROLLED for (bool narrow = !(p->row.flags & FLAG_MASK);; narrow = false) {
    fill_histogram(p, choose_bins(p, narrow));
    if (p->crew == 0 || holds_more_than_k(p) || p->block->bins.floor == weight_floor(p)) return;
  }
}

// How a cut is given: by a point on the tokens' counts or masses, best first, or by a rank.
#define BY_COUNT 0
#define BY_MASS 1
#define BY_RANK 2

FN LOCAL const Sums *running_sums(const Picking *p, u32 by) {
  return by == BY_MASS ? &p->block->masses : &p->block->amounts;
}

FN u32 bin_of_cut(const Picking *p, u32 by, u64 point) {
  if (by == BY_RANK) return bin_of(p, p->block->bins, point);
  u32 bin = 0;
  ROLLED for (u32 step = BINS / 2; step; step /= 2)
    if (in_bin(running_sums(p, by), bin + step - 1) <= point) bin += step;
  return bin;
}
