// What the second kernel's ways of picking share.
//
// One block picks a row's token. But a small batch has a crew of blocks for each row, which all
// take the same steps until chunks are first read again. If those are few, the first block goes on
// alone. If they are many, each block reads a part, and the last to finish goes on.

#define LIST_SIZE (PER_LANE * THREADS)
#define LIVE_SIZE (2 * THREADS)
#define WORTH_SHARING 3  // the steps that it has to save
#define FEW (THREADS < 256 ? 64 : 192)  // beyond it histograms are quicker than a sort
#define FIRST_GROUPS (THREADS < 64 ? THREADS : 64)
#define BINS (1u << BIN_BITS)

// A token, and the mass of it and all that rank ahead of it.
typedef struct {
  u64 rank, mass;
} Cut;

// A histogram's bins run down from the best token, and the last takes all that is left above
// `floor`. They are `width` apart in value. If the values are so close that many may be tied, that
// is 0, and they are 2^shift apart in rank.
typedef struct {
  u64 floor;
  float width;
  u32 shift;
} Bins;

// The bins from `first` up to `end`, which is left out.
typedef struct {
  u32 first, end;
} Span;

// The bins that one read of the row lists.
typedef struct {
  Span all, but;
} Listing;

// One for each bin, in halves, since not every device has 64-bit atomics.
typedef struct {
  u32 low[BINS], high[BINS];
} Sums;

typedef struct {
  Exchange exchange;
  u64 list[LIST_SIZE];  // ranks of candidates, in no order
  u64 few[FEW], sorted[FEW];
  Pair fractions;
  Cut kept;  // what a token was drawn from, for the probability rule
  Bins bins;
  Listing listing;
  Sums masses;   // of the histogram
  Sums amounts;  // its counts, until the first search
  u32 live[LIVE_SIZE];
  u32 live_count, list_count;
} Block;

// Of a row. Each is 0 again when the kernel ends.
typedef struct {
  u32 ballot;           // of the window that starts at this row
  u32 arrived, pooled;  // blocks of the crew that have done their part, and their candidates
} Counters;

// Of a row that has a crew: the counts and masses of its histogram. These too end as 0.
typedef struct {
  u32 counts[BINS];
  Sums masses;
} CommonBins;

typedef struct {
  Row row;
  LOCAL Block *block;
  LOCAL Exchange *exchange;
  GLOBAL u64 *masses;  // one for each chunk
  GLOBAL u64 *pooled;  // a list for the crew
  GLOBAL Counters *counters;
  GLOBAL CommonBins *common_bins;
  u64 best;  // the largest `chunk_rank`
  u32 live_count;
  u32 crew;  // 1 once this block is alone, and 0 once it has left the row to another
} Picking;

// A chunk's top, ranked as if it were the chunk's first token: none of its tokens ranks higher.
FN u64 chunk_rank(const Row *row, u32 chunk) {
  return rank_of(row->summaries[chunk].top, chunk * CHUNK);
}

FN float chunk_top(const Row *row, u32 chunk) {
  return chunk < row->chunks ? value_of_key(row->summaries[chunk].top) : 0.0f;
}

// With no branch, so that both loads are under way at once.
FN u64 best_of_two(const Row *row, u32 chunk, u32 step) {
  u32 last = row->chunks - 1;
  u64 one = chunk_rank(row, smaller(chunk, last));
  u64 other = chunk_rank(row, smaller(chunk + step, last));
  return larger64(chunk <= last ? one : 0, chunk + step <= last ? other : 0);
}

// The largest `chunk_rank` of every `step`-th chunk.
FN u64 best_chunk_from(const Row *row, u32 chunk, u32 step) {
  u64 best = best_of_two(row, chunk, step);
  ROLLED for (chunk += 2 * step; chunk < row->chunks; chunk += 2 * step)
    best = larger64(best, best_of_two(row, chunk, step));
  return best;
}

// Sets `best` from each thread's own, and empties the lists. On the way it deals the chunks into
// FIRST_GROUPS groups, and leaves the best of each in `few`.
FN void find_best(Picking *p, u64 own) {
  LOCAL Block *block = p->block;
  if (THREAD == 0) block->live_count = block->list_count = 0;
  block->list[THREAD] = own;
  BARRIER();  // every thread's is written
  if (THREAD < FIRST_GROUPS) {
    UNROLL for (u32 j = FIRST_GROUPS; j < THREADS; j += FIRST_GROUPS)
      own = larger64(own, block->list[THREAD + j]);
    block->few[THREAD] = own;
  }
  BARRIER();  // and every group's
  own = larger64(block->few[LANE], block->few[FIRST_GROUPS - 1 - LANE]);
  p->best = team_max64(p->exchange, own);
}

FN u64 weight_of(const Picking *p, u64 rank) {
  return mass_of(1u << SHARE_BITS, value_of(rank), value_of(p->best), p->row.scale);
}

FN Pair randoms(const Picking *p, u32 draw, u32 attempt) {
  u32 index = p->row.record->index;
  return random_fractions(p->row.record->seed, *(p->row.word - index) + index, draw, attempt);
}

// One thread, of the team that has least to do, works out a draw's numbers for after a barrier.
FN void prepare_fractions(const Picking *p, u32 attempt) {
  if (THREAD == THREADS - 1) p->block->fractions = randoms(p, p->row.record->draw, attempt);
}

// The lowest rank that min-p keeps.
FN u64 min_p_floor(const Picking *p) {
  if (!(p->row.flags & FLAG_MIN_P)) return LOWEST_RANK;
  u32 key = key_of(value_of(p->best) + p->row.record->min_p_margin);
  return larger64(rank_of(key, LAST_ID), LOWEST_RANK);
}

// The mass that top-p's leading run has to reach.
FN u64 top_p_mass(const Picking *p, u64 total) {
  return larger64(MULTIPLY_HIGH(p->row.record->top_p, total), 1);
}

// Live chunks are those that have to be read again.
FN void empty_lists(const Picking *p) {
  BARRIER();  // the last lists are no longer read
  if (THREAD == 0) p->block->live_count = p->block->list_count = 0;
  BARRIER();  // the counts are 0
}

FN void add_live(const Picking *p, u32 chunk) {
  u32 place = ADD_LOCAL(&p->block->live_count, 1);
  if (place < LIVE_SIZE) p->block->live[place] = chunk;
}

// Lists the chunks that may hold a token at or above `floor`. The lists are empty.
FN void find_live_chunks(Picking *p, u64 floor) {
  u32 last = p->row.chunks - 1;
  ROLLED for (u32 chunk = THREAD; chunk <= last; chunk += 2 * THREADS) {
    u32 other = chunk + THREADS;
    bool is_live = chunk_rank(&p->row, chunk) >= floor;
    bool other_is_live = (chunk_rank(&p->row, smaller(other, last)) >= floor) & (other <= last);
    if (is_live | other_is_live) add_live(p, is_live ? chunk : other);
    if (is_live & other_is_live) add_live(p, other);
  }
  BARRIER();  // the list is whole
  p->live_count = p->block->live_count;
}

// The teams take the live chunks in turn. They take all chunks if the list overflowed, and in a
// crew, whose lists differ in order.
FN bool goes_by_list(const Picking *p) { return p->crew == 1 && p->live_count <= LIVE_SIZE; }

FN u32 live_steps(const Picking *p) {
  if (goes_by_list(p)) return (p->live_count + TEAMS - 1) / TEAMS;
  return p->crew ? (p->row.chunks - 1) / (TEAMS * p->crew) + 1 : 0;
}

FN u32 live_chunk(const Picking *p, u32 step) {
  u32 place = step * TEAMS + TEAM, listed = p->block->live[place % LIVE_SIZE];
  u32 dealt = place * p->crew + (p->crew > 1 ? BLOCK_X : 0);
  return !goes_by_list(p) ? dealt : place < p->live_count ? listed : NO_CHUNK;
}

// Before the live chunks are read.
FN void disband_unless_needed(Picking *p) {
  if (p->crew < 2) return;
  if (p->live_count * p->crew <= p->row.chunks + WORTH_SHARING * TEAMS * p->crew)
    p->crew = BLOCK_X == 0;
}

// Takes a counter's value and leaves 0.
FN u32 take(GLOBAL u32 *counter) {
  u32 value = ADD_GLOBAL(counter, 0);
  ADD_GLOBAL(counter, 0u - value);
  return value;
}

// After a crew has read them. The last block to come here sees what the others wrote, and goes on.
FN void regroup(Picking *p) {
#ifdef FENCE_DEVICE
  FENCE_DEVICE();
  BARRIER();  // this block's writes are out
  bool is_last = THREAD == 0 && ADD_GLOBAL(&p->counters->arrived, 1) == p->crew - 1;
  if (is_last) ADD_GLOBAL(&p->counters->arrived, 0u - p->crew);
  p->crew = (u32)broadcast(p->exchange, THREAD == 0, is_last, 0).first;
  FENCE_DEVICE();
#endif
}

// A team's way through its live chunks. The next one's loads are under way while it works.
typedef struct {
  u32 step, chunk;
  Raw raw;
} Walk;

FN Walk walk_from(const Picking *p, u32 step) {
  Walk walk;
  walk.step = step;
  walk.chunk = live_chunk(p, step);
  walk.raw = fetch(&p->row, first_token(walk.chunk));
  return walk;
}

// The values of `walk->chunk`, from which it moves on.
FN Values read_on(const Picking *p, Walk *walk) {
  Walk here = *walk;
  *walk = walk_from(p, here.step + 1);
  return adjusted(&p->row, here.raw, first_token(here.chunk));
}

// For work on a single chunk, which the first team does.
FN u32 first_team_only(u32 chunk) { return TEAM == 0 ? chunk : NO_CHUNK; }

// From the one thread that has a rank to all.
FN u64 shared_rank(const Picking *p, u64 rank) {
  return broadcast(p->exchange, rank != 0, rank, 0).first;
}

FN u32 pick_greedy(const Picking *p) {
  u32 chunk = first_team_only(id_of(p->best) / CHUNK);
  Values values = read_chunk(&p->row, chunk);
  u64 best = 0;
  EACH(j) best = larger64(best, rank_at(values, chunk, j));
  return id_of(team_max64(p->exchange, best));
}
