// What the second kernel's ways of picking share. One block works on one row.

#define LIST_SIZE (PER_LANE * THREADS)
#define LIVE_SIZE (2 * THREADS)
#define BIN_BITS 9
#define BINS (1u << BIN_BITS)

typedef struct {
  Exchange exchange;
  u64 list[LIST_SIZE];  // ranks of candidates, in no order
  u64 amounts[THREADS];
  u32 bins_low[BINS], bins_high[BINS];
  u32 live[LIVE_SIZE];
  u32 live_count, list_count;
} Block;

typedef struct {
  Row row;
  LOCAL Block *block;
  LOCAL Exchange *exchange;
  GLOBAL u64 *masses;  // one for each chunk
  u64 best;            // the largest `chunk_rank`
  u32 live_count;
} Picking;

// A chunk's top, ranked as if it were the chunk's first token: none of its tokens ranks higher.
FN u64 chunk_rank(const Row *row, u32 chunk) {
  return rank_of(row->summaries[chunk].top, chunk * CHUNK);
}

FN float chunk_top(const Row *row, u32 chunk) {
  return chunk < row->chunks ? value_of_key(row->summaries[chunk].top) : 0.0f;
}

// The largest `chunk_rank` of every `step`-th chunk.
FN u64 best_chunk_from(const Row *row, u32 chunk, u32 step) {
  u64 best = 0;
  for (; chunk < row->chunks; chunk += step) best = larger64(best, chunk_rank(row, chunk));
  return best;
}

FN u64 weight_of(const Picking *p, u64 rank) {
  return mass_of(1u << SHARE_BITS, value_of(rank), value_of(p->best), p->row.scale);
}

FN Pair randoms(const Picking *p, u32 draw, u32 attempt) {
  return random_fractions(p->row.record->seed, p->row.record->position, draw, attempt);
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

// List the live chunks: those that may hold a token at or above `floor`.
FN void find_live_chunks(Picking *p, u64 floor) {
  LOCAL Block *block = p->block;
  BARRIER();  // the last lists are no longer read
  if (THREAD == 0) block->live_count = block->list_count = 0;
  BARRIER();  // the counts are 0
  ROLLED for (u32 chunk = THREAD; chunk < p->row.chunks; chunk += THREADS) {
    if (chunk_rank(&p->row, chunk) < floor) continue;
    u32 place = ADD_LOCAL(&block->live_count, 1);
    if (place < LIVE_SIZE) block->live[place] = chunk;
  }
  BARRIER();  // the list is whole
  p->live_count = block->live_count;
}

// The teams share out the live chunks, or all chunks if the list overflowed.
FN u32 live_steps(const Picking *p) {
  return ((p->live_count <= LIVE_SIZE ? p->live_count : p->row.chunks) + TEAMS - 1) / TEAMS;
}

FN u32 live_chunk(const Picking *p, u32 step) {
  u32 place = step * TEAMS + TEAM;
  if (p->live_count > LIVE_SIZE) return place;
  return place < p->live_count ? p->block->live[place] : NO_CHUNK;
}

FN Raw fetch_live(const Picking *p, u32 step) {
  return fetch(&p->row, first_token(live_chunk(p, step)));
}

// A step's values. `ahead` holds its logits, and is given the next step's while this one works.
FN Values read_live(const Picking *p, u32 step, Raw *ahead) {
  Raw raw = *ahead;
  *ahead = fetch_live(p, step + 1);
  return adjusted(&p->row, raw, first_token(live_chunk(p, step)));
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
