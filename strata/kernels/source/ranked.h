// Picks that go by rank: top-k, then top-p and min-p, each cutting the pool shorter.

#define COMPARED_GROUPS 128

// A rank that not many more than k tokens reach. Chunks are dealt into groups, and the k-th best
// group has k tokens at or above its own best. For a larger k it is a guess from a sample of the
// groups: about 3.5 tokens a group reach the best of one that is nearly the worst.
FN u64 likely_floor(const Picking *p, u32 k) {
  u32 groups = larger(smaller((k / 16 + 1) * 32, COMPARED_GROUPS), k / 2 + 1);
  groups = smaller(smaller(groups, THREADS), p->row.chunks);
  if (k > 2 * groups) return LOWEST_RANK;
  u32 compared = smaller(groups, COMPARED_GROUPS);
  u32 wanted_place = smaller(k, compared - compared / 32) - 1;

  bool holds_one = THREAD < compared;
  u32 group = THREAD * larger(groups, COMPARED_GROUPS) / COMPARED_GROUPS;
  u64 own = 0;
  if (holds_one) own = p->block->amounts[THREAD] = best_chunk_from(&p->row, group, groups);
  BARRIER();  // every group's best is written
  u32 place = 0;
  for (u32 other = 0; other < (holds_one ? compared : 0); other++)
    place += p->block->amounts[other] > own;
  u64 found = broadcast(p->exchange, holds_one && place == wanted_place, own, 0).first;
  return larger64(found - (CHUNK - 1), LOWEST_RANK);  // the top may be its chunk's last token
}

// A pool that holds the first k tokens, and `kept`: the last of them.
FN Pool keep_top_k(Picking *p, Cut *kept) {
  u32 k = p->row.record->top_k;
  u64 floor = k < p->row.vocab ? likely_floor(p, k) : LOWEST_RANK;
  Pool pool;
  for (;;) {
    pool = gather(p, floor);
    if (pool.count < k && floor > LOWEST_RANK) {  // the guess was too high
      floor = LOWEST_RANK;
      continue;
    }
    kept->rank = floor;
    if (pool.count > k || is_sorted(&pool))
      *kept = find(p, &pool, smaller(k, pool.count) - 1, false);
    if (is_listed(&pool) || k > LIST_SIZE) break;
    floor = kept->rank;  // now exactly k are left, and they fit the list
  }
  pool.floor = kept->rank;
  return pool;
}

// Cuts by top-k, top-p and min-p. Returns the drawn token, and in `kept` what it was drawn from.
FN u32 pick_ranked(Picking *p, Cut *kept) {
  Pool pool = keep_top_k(p, kept);
  if (!is_sorted(&pool)) kept->mass = mass_from(p, &pool, kept->rank);

  if (p->row.flags & FLAG_TOP_P) *kept = find(p, &pool, top_p_mass(p, kept->mass) - 1, true);
  u64 floor = larger64(kept->rank, min_p_floor(p));
  if (floor > kept->rank || kept->mass == 0) kept->mass = mass_from(p, &pool, floor);
  pool.floor = kept->rank = floor;

  u64 point = MULTIPLY_HIGH(randoms(p, p->row.record->draw, 0).first, kept->mass);
  return id_of(find(p, &pool, point, true).rank);
}
