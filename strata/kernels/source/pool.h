// A pool is the tokens at or above some rank. `find` locates one in it by count or by mass.
//
// A few candidates are sorted by comparing all pairs. More are listed in block memory and searched
// by histograms. Any that do not fit are searched the same way, by reading the row again.

#define SORT_SIZE (THREADS < 160 ? THREADS : 160)  // beyond it histograms are quicker

typedef struct {
  u64 floor;
  u32 count;
  // In a sorted pool, the one candidate that this thread holds, and what ranks ahead of it.
  u64 rank, weight, mass_ahead;
  u32 place;
} Pool;

FN bool is_sorted(const Pool *pool) { return pool->count <= SORT_SIZE; }
FN bool is_listed(const Pool *pool) { return pool->count <= LIST_SIZE; }

FN void list_candidates(const Picking *p, Values values, u32 chunk, Floor floor) {
  u32 count = 0;
  EACH(j) count += reaches_at(floor, values, chunk, j);
  if (count == 0) return;
  u32 place = ADD_LOCAL(&p->block->list_count, count);
  if (place + count > LIST_SIZE) return;
  EACH(j) {
    if (reaches_at(floor, values, chunk, j)) p->block->list[place++] = rank_at(values, chunk, j);
  }
}

FN void sort(const Picking *p, Pool *pool) {
  LOCAL Block *block = p->block;
  bool holds_one = THREAD < pool->count;
  if (holds_one) {
    pool->rank = block->list[THREAD];
    pool->weight = block->amounts[THREAD] = weight_of(p, pool->rank);
  }
  BARRIER();  // every weight is written
  for (u32 other = 0; other < (holds_one ? pool->count : 0); other++) {
    bool is_ahead = block->list[other] > pool->rank;
    pool->place += is_ahead;
    pool->mass_ahead += is_ahead ? block->amounts[other] : 0;
  }
}

FN Pool gather(Picking *p, u64 floor) {
  find_live_chunks(p, floor);
  Raw ahead = fetch_live(p, 0);
  ROLLED for (u32 step = 0; step < live_steps(p); step++)
    list_candidates(p, read_live(p, step, &ahead), live_chunk(p, step), floor_at(floor));
  BARRIER();  // the list is whole
  Pool pool = {floor, p->block->list_count, 0, 0, 0, 0};
  if (is_sorted(&pool)) sort(p, &pool);
  return pool;
}

FN u32 pool_steps(const Picking *p, const Pool *pool) {
  return is_listed(pool) ? 1 : live_steps(p);
}

// This thread's part of the pool. It may include ranks below the floor.
FN Amounts pool_ranks(const Picking *p, const Pool *pool, u32 step) {
  Amounts ranks;
  if (is_listed(pool)) {
    EACH(j) {
      u32 place = j * THREADS + THREAD;
      ranks.at[j] = place < pool->count ? p->block->list[place] : 0;
    }
  } else {
    Values values = read_chunk(&p->row, live_chunk(p, step));
    EACH(j) ranks.at[j] = rank_at(values, live_chunk(p, step), j);
  }
  return ranks;
}

FN u64 mass_from(const Picking *p, const Pool *pool, u64 floor) {
  u64 mass = 0;
  ROLLED for (u32 step = 0; step < pool_steps(p, pool); step++) {
    Amounts ranks = pool_ranks(p, pool, step);
    EACH(j) if (ranks.at[j] >= floor) mass += weight_of(p, ranks.at[j]);
  }
  return block_sum(p->exchange, mass);
}

// Not every device has 64-bit atomics.
FN void add_to_bin(LOCAL Block *block, u32 bin, u64 amount) {
  u32 low = (u32)amount;
  u32 carry = ADD_LOCAL(&block->bins_low[bin], low) + low < low;
  if ((u32)(amount >> 32) + carry) ADD_LOCAL(&block->bins_high[bin], (u32)(amount >> 32) + carry);
}

typedef struct {
  u64 low, high;
} Range;

#define OWN_BINS (BINS / THREADS)
#define EACH_OWN_BIN(bin) for (u32 bin = THREAD * OWN_BINS; bin < (THREAD + 1) * OWN_BINS; bin++)

FN u64 bin_amount(const Picking *p, u32 bin) {
  return (u64)p->block->bins_high[bin] << 32 | p->block->bins_low[bin];
}

// The bin that covers `point`, and the amount in the bins before it.
FN Pair locate_bin(const Picking *p, u64 point) {
  u64 own = 0;
  EACH_OWN_BIN(bin) own += bin_amount(p, bin);
  u64 before = block_scan(p->exchange, own).before;
  bool is_mine = covers(before, own, point);
  u32 bin = THREAD * OWN_BINS;
  while (is_mine && !covers(before, bin_amount(p, bin), point)) before += bin_amount(p, bin++);
  return broadcast(p->exchange, is_mine, bin, before);
}

// Fills the bins from `range.high` down. Returns the range that tokens occupy.
FN Range fill_bins(const Picking *p, const Pool *pool, Range range, u32 shift, bool by_mass) {
  EACH_OWN_BIN(bin) p->block->bins_low[bin] = p->block->bins_high[bin] = 0;
  BARRIER();  // the bins are empty
  u64 lowest = range.high, highest = range.low;
  ROLLED for (u32 step = 0; step < pool_steps(p, pool); step++) {
    Amounts ranks = pool_ranks(p, pool, step);
    EACH(j) {
      u64 rank = ranks.at[j];
      if (rank < range.low || rank > range.high) continue;
      add_to_bin(p->block, (u32)((range.high - rank) >> shift), by_mass ? weight_of(p, rank) : 1);
      lowest = smaller64(lowest, rank), highest = larger64(highest, rank);
    }
  }
  Range occupied;  // the barriers in these also complete the bins
  occupied.low = ~block_max(p->exchange, ~lowest);
  occupied.high = block_max(p->exchange, highest);
  return occupied;
}

// Each round keeps the one bin that covers the point, so it ends after 64 / BIN_BITS at most.
FN u64 narrow(const Picking *p, const Pool *pool, u64 point, bool by_mass) {
  Range range = {pool->floor, p->best};
  while (range.low < range.high) {
    u32 shift = larger(64 - LEADING_ZEROS(range.high - range.low), BIN_BITS) - BIN_BITS;
    Range occupied = fill_bins(p, pool, range, shift, by_mass);
    if (occupied.low == occupied.high) return occupied.low;
    Pair bin = locate_bin(p, point);
    u64 bin_high = range.high - (bin.first << shift);
    range.low = bin_high - smaller64(((u64)1 << shift) - 1, bin_high - occupied.low);
    range.high = smaller64(bin_high, occupied.high);
    point -= bin.second;
  }
  return range.low;
}

// A token, and the mass of it and all that rank ahead of it.
typedef struct {
  u64 rank, mass;
} Cut;

// The token that covers `point` when the pool is laid out best first, each token taking up its
// weight or else 1. An unsorted pool leaves the mass to `mass_from`, since a draw needs none.
FN Cut find(const Picking *p, const Pool *pool, u64 point, bool by_mass) {
  Cut cut = {0, 0};
  if (is_sorted(pool)) {
    bool is_mine = by_mass ? covers(pool->mass_ahead, pool->weight, point)
                           : THREAD < pool->count && pool->place == point;
    Pair found = broadcast(p->exchange, is_mine, pool->rank, pool->mass_ahead + pool->weight);
    cut.rank = found.first, cut.mass = found.second;
  } else {
    cut.rank = narrow(p, pool, point, by_mass);
  }
  return cut;
}
