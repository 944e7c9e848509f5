// A pool is the tokens from some rank up to another, which it leaves out.
//
// A few candidates are sorted by comparing all pairs. More are listed in block memory and searched
// by histograms. Any that do not fit are searched the same way, by reading the row again.

#define NO_CEILING (~(u64)0)
#define SPARE_TIES 7

typedef struct {
  u64 floor, ceiling;
  u32 count;
} Pool;

// Values that a list leaves out, though they lie within its pool.
typedef struct {
  float from, under;
} Gap;

FN bool is_few(const Pool *pool) { return pool->count <= FEW; }
FN bool is_listed(const Pool *pool) { return pool->count <= LIST_SIZE; }

// Of eight values from token `first` on: the rank of the first that has its bit set. Few have, so
// loops go over the bits.
FN u64 first_pending(const float *octet, u32 first, u32 pending) {
  u32 bit = lowest_bit(pending);
  return rank_of(key_of(value_at_bit(octet, bit)), first + POPCOUNT(bit - 1));
}

FN void list_octet(const Picking *p, const float *octet, u32 first, u32 pending) {
  if (pending == 0) return;
  u32 place = ADD_LOCAL(&p->block->list_count, POPCOUNT(pending));
  if (place + POPCOUNT(pending) > LIST_SIZE) return;
  ROLLED do {
    p->block->list[place++] = first_pending(octet, first, pending);
  } while (pending &= pending - 1);
}

// An octet is held against one value for each end of the pool. So where an end cuts through an
// octet's ties, up to SPARE_TIES tokens beyond it are listed too.
FN void list_candidates(const Picking *p, Values values, u32 chunk, const Pool *pool, Gap gap) {
  Floor floor = floor_at(pool->floor), ceiling = floor_at(pool->ceiling);
  EACH_OCTET(j) {
    u32 first = first_token(chunk) + j, pending = 0;
    float from = least_value(floor, first), under = least_value(ceiling, first + SPARE_TIES);
    EACH_OF_8(i) {
      float value = values.at[j + i];
      bool is_over = pool->ceiling != NO_CEILING && value >= under;
      bool is_in_gap = (value >= gap.from) & (value < gap.under);
      pending |= (value >= from) & !is_over & !is_in_gap ? 1u << i : 0;
    }
    list_octet(p, values.at + j, first, pending);
  }
}

// The draw's random numbers are worked out while the first loads are under way.
FN void list_live_chunks(const Picking *p, const Pool *pool, Gap gap) {
  Walk walk = walk_from(p, 0);
  prepare_fractions(p, 0);
  ROLLED while (walk.chunk < p->row.chunks) {
    u32 chunk = walk.chunk;
    list_candidates(p, read_on(p, &walk), chunk, pool, gap);
  }
}

// Puts up to FEW ranks into `sorted`, best first. A team finds the places of four at a time, each
// in a byte of one sum.
FN void sort(const Picking *p, LOCAL const u64 *ranks, u32 count) {
  ROLLED for (u32 round = 0; round < count; round += 4 * TEAMS) {
    u32 first = round + 4 * TEAM, places = 0;
#ifdef SHUFFLE_XOR
    if (first - 4 * (TEAM % 2) >= count) break;  // a wavefront stays together
#endif
    u64 own[4];
    UNROLL for (u32 j = 0; j < 4; j++) own[j] = ranks[smaller(first + j, count - 1)];
    ROLLED for (u32 at = LANE; at < count; at += 2 * TEAM_SIZE) {
      u64 one = ranks[at], other = at + TEAM_SIZE < count ? ranks[at + TEAM_SIZE] : 0;
      UNROLL for (u32 j = 0; j < 4; j++)
        places += ((u32)(one > own[j]) + (other > own[j])) << 8 * j;
    }
    places = team_sum(p->exchange, places);
    UNROLL for (u32 done = 0; done < 4; done += TEAM_SIZE) {
      u32 j = done + LANE;
      if (j < 4 && first + j < count) p->block->sorted[places >> 8 * j & 0xff] = ranks[first + j];
    }
  }
  BARRIER();  // every rank is in its place
}

// A crew's blocks add their lists to a common one, and the block that goes on takes it over.
FN void join_lists(Picking *p) {
  LOCAL Block *block = p->block;
  u32 count = block->list_count, start = THREAD == 0 ? ADD_GLOBAL(&p->counters->pooled, count) : 0;
  start = (u32)broadcast(p->exchange, THREAD == 0, start, 0).first;
  ROLLED for (u32 at = THREAD; at < count && start + count <= LIST_SIZE; at += THREADS)
    p->pooled[start + at] = block->list[at];
  regroup(p);
  if (THREAD == 0) block->list_count = p->crew ? take(&p->counters->pooled) : 0;
  BARRIER();  // the count is the crew's
  count = block->list_count;
  for (u32 at = THREAD; at < count && count <= LIST_SIZE; at += THREADS)
    block->list[at] = p->pooled[at];
  BARRIER();  // and so is the list
}

FN Pool gather(Picking *p, u64 floor, u64 ceiling, Gap gap) {
  Pool pool = {floor, ceiling, 0};
  find_live_chunks(p, floor);
  disband_unless_needed(p);
  if (p->crew == 1 && !(p->row.flags & (FLAG_MASK | FLAGS_EDITED))) {
    Picking plain = *p;  // the compiler makes this copy of the loop short and straight
    plain.row.flags = 0, plain.crew = 1;
    list_live_chunks(&plain, &pool, gap);
  } else if (p->crew) {
    list_live_chunks(p, &pool, gap);
  }
  BARRIER();  // the list is whole
  if (p->crew > 1) join_lists(p);
  pool.count = p->block->list_count;
  return pool;
}

FN u32 pool_steps(const Picking *p, const Pool *pool) {
  return is_listed(pool) ? 1 : live_steps(p);
}

// This thread's part of the pool. It may include ranks that lie outside it.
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

FN u64 mass_of_pool(const Picking *p, const Pool *pool) {
  u64 mass = 0;
  ROLLED for (u32 step = 0; step < pool_steps(p, pool); step++) {
    Amounts ranks = pool_ranks(p, pool, step);
    EACH(j) {
      if (j * THREADS >= pool->count) break;
      u64 rank = ranks.at[j];
      if (rank >= pool->floor && rank < pool->ceiling) mass += weight_of(p, rank);
    }
  }
  return block_sum(p->exchange, mass);
}

FN void add_to_bin(LOCAL Sums *sums, u32 bin, u64 amount) {
  u32 low = (u32)amount;
  u32 carry = ADD_LOCAL(&sums->low[bin], low) + low < low;
  if ((u32)(amount >> 32) + carry) ADD_LOCAL(&sums->high[bin], (u32)(amount >> 32) + carry);
}

FN void set_bin(LOCAL Sums *sums, u32 bin, u64 amount) {
  sums->low[bin] = (u32)amount, sums->high[bin] = (u32)(amount >> 32);
}

FN u64 in_bin(LOCAL const Sums *sums, u32 bin) {
  return (u64)sums->high[bin] << 32 | sums->low[bin];
}

typedef struct {
  u64 low, high;
} Range;

#define OWN_BINS (BINS / THREADS)
#define EACH_OWN_BIN(bin) for (u32 bin = THREAD * OWN_BINS; bin < (THREAD + 1) * OWN_BINS; bin++)

// Of the narrowest bins that take in so many ranks and one more.
FN u32 bin_shift(u64 span) { return larger(64 - LEADING_ZEROS(span), BIN_BITS) - BIN_BITS; }

// The bin that covers `point`, and the amount in the bins before it.
FN Pair locate_bin(const Picking *p, u64 point) {
  LOCAL const Sums *sums = &p->block->amounts;
  u64 own = 0;
  EACH_OWN_BIN(bin) own += in_bin(sums, bin);
  u64 before = block_scan(p->exchange, own).before;
  bool is_mine = covers(before, own, point);
  u32 bin = THREAD * OWN_BINS;
  while (is_mine && !covers(before, in_bin(sums, bin), point)) before += in_bin(sums, bin++);
  return broadcast(p->exchange, is_mine, bin, before);
}

// Fills the bins from `range.high` down. Returns the range that tokens occupy.
FN Range fill_bins(const Picking *p, const Pool *pool, Range range, u32 shift, bool by_mass) {
  LOCAL Sums *sums = &p->block->amounts;
  EACH_OWN_BIN(bin) set_bin(sums, bin, 0);
  BARRIER();  // the bins are empty
  u64 lowest = range.high, highest = range.low;
  ROLLED for (u32 step = 0; step < pool_steps(p, pool); step++) {
    Amounts ranks = pool_ranks(p, pool, step);
    EACH(j) {
      if (j * THREADS >= pool->count) break;
      u64 rank = ranks.at[j];
      if (rank < range.low || rank > range.high) continue;
      add_to_bin(sums, (u32)((range.high - rank) >> shift), by_mass ? weight_of(p, rank) : 1);
      lowest = smaller64(lowest, rank), highest = larger64(highest, rank);
    }
  }
  Range occupied;  // the barriers in these also complete the bins
  occupied.low = ~block_max(p->exchange, ~lowest);
  occupied.high = block_max(p->exchange, highest);
  return occupied;
}

// The token that covers `point` when the pool is laid out best first, each token taking up its
// weight or else 1. Each round keeps one bin, so it ends after 64 / BIN_BITS at most.
FN u64 find(const Picking *p, const Pool *pool, u64 point, bool by_mass) {
  Range range = {pool->floor, smaller64(pool->ceiling - 1, p->best)};
  while (range.low < range.high) {
    u32 shift = bin_shift(range.high - range.low);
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
