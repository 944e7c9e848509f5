// Picks that go by rank: top-k, then top-p and min-p, each cutting the pool shorter.

#define COMPARED_GROUPS (FEW < 128 ? FEW : 128)

// A rank that not many more than k tokens reach. Chunks are dealt into groups, and the k-th best
// group has k tokens at or above its own best. For a larger k it is a guess from a sample of the
// groups: about 3.5 tokens a group reach the best of one that is nearly the worst, 5.5 the worst.
FN u64 likely_floor(const Picking *p, u32 k) {
  u32 groups = k <= FIRST_GROUPS / 2 ? FIRST_GROUPS : larger(COMPARED_GROUPS, k / 2 + 1);
  groups = smaller(groups, p->row.chunks);
  if (k > 4 * groups) return LOWEST_RANK;
  u32 compared = smaller(groups, COMPARED_GROUPS);
  if (groups != FIRST_GROUPS) {
    BARRIER();  // the first groups are no longer read
    ROLLED for (u32 at = THREAD; at < compared; at += THREADS) {
      u32 group = at * larger(groups, COMPARED_GROUPS) / COMPARED_GROUPS;
      p->block->few[at] = best_chunk_from(&p->row, group, groups);
    }
    BARRIER();  // every group's best is written
  }
  sort(p, p->block->few, compared);
  u64 found = p->block->sorted[smaller(k, compared - (k > 2 * groups ? 0 : compared / 32)) - 1];
  return larger64(found - (CHUNK - 1), LOWEST_RANK);  // the top may be its chunk's last token
}

// The first k tokens. If they are few they lie in `sorted`, and there are `count` of them.
// Otherwise the pool may have more. If it is not listed, they take a histogram of the row.
FN Pool keep_top_k(Picking *p, u32 k) {
  Pool unlisted = {LOWEST_RANK, NO_CEILING, LIST_SIZE + 1};
  bool may_overflow = k > FEW && p->row.vocab > LIST_SIZE;
  if (may_overflow && k > smaller(2 * p->row.chunks, LIST_SIZE / 3)) return unlisted;
  u64 floor = k < p->row.vocab ? likely_floor(p, k) : LOWEST_RANK;
  // A model's likely tokens crowd into its low ids, so the guess can be far too low.
  if (may_overflow && likely_count(p, sampled_ranks(&p->row), floor) > LIST_SIZE)
    return unlisted;
  for (;; empty_lists(p)) {
    Gap none = {0.0f, 0.0f};
    Pool pool = gather(p, floor, NO_CEILING, none);
    if (p->crew == 0) return pool;
    if (pool.count < k && floor > LOWEST_RANK) {  // the guess was too high
      floor = LOWEST_RANK;
    } else if (is_few(&pool)) {
      sort(p, p->block->list, pool.count);
      pool.count = smaller(pool.count, k);
      return pool;
    } else if (k + SPARE_TIES > FEW) {
      return pool;
    } else {
      floor = find(p, &pool, k - 1, false);  // so that few are gathered
    }
  }
}

// The first team's lanes take the sorted tokens in turn. Their running masses lie in `few`.
#define EACH_ROUND(at, lanes) for (u32 at = LANE; at - LANE < lanes; at += TEAM_SIZE)
FN u64 mass_through(const Picking *p, u32 at) { return TEAM == 0 ? p->block->few[at] : ~(u64)0; }

// The first sorted token whose running mass passes `point`.
FN u64 first_past(const Picking *p, u32 lanes, u64 point) {
  u32 before = 0;
  EACH_ROUND(at, lanes) before += mass_through(p, at) <= point;
  return p->block->sorted[team_sum(p->exchange, before)];
}

// One team does it all, so the others do not compete with it and it needs no barrier.
FN u32 pick_among_few(const Picking *p, u32 count, u32 lanes) {
  u64 total = 0, floor = min_p_floor(p), reaching = 0, fraction = p->block->fractions.first;
  EACH_ROUND(at, lanes) {
    u64 rank = p->block->sorted[smaller(at, count - 1)];
    u64 through = total + team_scan(p->exchange, at < count ? weight_of(p, rank) : 0);
    if (TEAM == 0) p->block->few[at] = through;
    if (rank >= floor) reaching = through;
    total = team_max64(p->exchange, through);
  }
  // Top-p keeps the least running mass that is enough, and min-p the last that reaches its floor.
  u64 wanted = p->row.flags & FLAG_TOP_P ? top_p_mass(p, total) : total, least = total;
  EACH_ROUND(at, lanes) {
    if (mass_through(p, at) >= wanted) least = smaller64(least, mass_through(p, at));
  }
  u64 mass = smaller64(~team_max64(p->exchange, ~least), team_max64(p->exchange, reaching));
  if (p->row.flags & (FLAG_EXPORT | FLAG_JUDGE)) {
    Cut kept = {first_past(p, lanes, mass - 1), mass};
    if (THREAD == 0) p->block->kept = kept;
  }
  return id_of(first_past(p, lanes, MULTIPLY_HIGH(fraction, mass)));
}

// The first thread gets the drawn token.
FN u32 pick_ranked(Picking *p, Pool pool) {
  if (pool.count <= TEAM_SIZE)  // no loops
    return WITH_FIRST_TEAM ? pick_among_few(p, pool.count, TEAM_SIZE) : 0;
  if (is_few(&pool)) return WITH_FIRST_TEAM ? pick_among_few(p, pool.count, pool.count) : 0;
  return pick_among_many(p, pool);
}
