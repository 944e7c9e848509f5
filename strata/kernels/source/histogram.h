// For more candidates than a block can list. One read of the row, which a crew shares, counts and
// weighs them by bins. Only the bins in which the cuts fall are then listed.
//
// How the bins are chosen changes the speed and never a token.

#define WEIGHTLESS_EXPONENT (WEIGHT_BITS + 1.0f)
#define TWO_BINADES (2u << MANTISSA_WIDTH)
#define LAST_BIN (BINS - 1)
#define MOST_HALVINGS 3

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

// They span the sample. Tokens that weigh nothing are left out.
FN Bins widest_bins(const Picking *p, Amounts sample) {
  const Row *row = &p->row;
  float top = value_of(p->best), weightless = top - WEIGHTLESS_EXPONENT * reciprocal(row->scale);
  Bins bins = {larger64(rank_of(key_of(weightless), LAST_ID), LOWEST_RANK), 0.0f, 0};
  u64 lowest = ~(u64)0;
  EACH(j) if (sample.at[j] >= bins.floor) lowest = smaller64(lowest, sample.at[j]);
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

FN u64 edge_under(const Picking *p, Bins bins, u32 bin) {
  float edge = (float)(top_level(p, bins) - (i32)bin) * bins.width;
  return larger64(rank_of(key_of(edge), LAST_ID), bins.floor);
}

// Finer bins, which leave out tokens that are very likely beyond the first k.
FN Bins narrowed(const Picking *p, Amounts sample, Bins bins) {
  u64 k = p->row.record->top_k, enough = k + k / 4 + 16 * p->row.vocab / LIST_SIZE;
  ROLLED for (u32 halvings = 0; halvings < MOST_HALVINGS && bins.width > TINY; halvings++) {
    Bins finer = bins;
    finer.width *= 0.5f;
    finer.floor = edge_under(p, finer, LAST_BIN);
    if (likely_count(p, sample, finer.floor) < enough) break;
    bins = finer;
  }
  return bins;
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
  return edge_under(p, bins, bin);
}

FN void add_run(LOCAL Block *block, u32 bin, u32 count, u64 mass) {
  ADD_LOCAL(&block->amounts.low[bin], count);
  add_to_bin(&block->masses, bin, mass);
}

// A thread adds a run of tokens in one bin at once, so that ties do not queue up for it.
FN void bin_live_chunks(const Picking *p, Bins bins) {
  ROLLED for (u32 step = 0; step < live_steps(p); step++) {
    u32 chunk = live_chunk(p, step), run_bin = 0, count = 0;
    u64 mass = 0;
    Values values = read_chunk(&p->row, chunk);
    EACH(j) {
      u64 rank = rank_at(values, chunk, j);
      if (rank < bins.floor) continue;
      u32 bin = bin_of(p, bins, rank);
      if (bin != run_bin && count) add_run(p->block, run_bin, count, mass), mass = count = 0;
      run_bin = bin, mass += weight_of(p, rank), count++;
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
  ROLLED for (bool narrows = !(p->row.flags & FLAG_MASK);; narrows = false) {
    Amounts sample = sampled_ranks(&p->row);
    Bins widest = widest_bins(p, sample), bins = narrows ? narrowed(p, sample, widest) : widest;
    bool leaves_out_tokens = bins.floor != widest.floor;
    fill_histogram(p, bins);
    if (p->crew == 0 || !leaves_out_tokens || holds_more_than_k(p)) return;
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

FN u64 bin_ceiling(const Picking *p, u32 bin) {
  return bin ? bin_floor(p, p->block->bins, bin - 1) : p->best + 1;
}
