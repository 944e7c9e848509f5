// Picks with no top-k: draw a chunk, then a token in it. Nothing is sorted.

typedef struct {
  u64 at[PER_LANE];
} Amounts;

// Each thread answers for a run of consecutive chunks.
FN u32 run_start(const Picking *p, u32 thread) {
  return smaller(thread * ((p->row.chunks + THREADS - 1) / THREADS), p->row.chunks);
}

#define EACH_OWN_CHUNK(p, chunk) \
  ROLLED for (u32 chunk = run_start(p, THREAD); chunk < run_start(p, THREAD + 1); chunk++)

// Sets the masses of this thread's chunks from their sums of shares.
FN Stretch masses_from_shares(const Picking *p, bool from_scan) {
  u64 own = 0;
  EACH_OWN_CHUNK(p, chunk) {
    u32 shares = from_scan ? p->row.summaries[chunk].shares : (u32)p->masses[chunk];
    u64 mass = mass_of(shares, chunk_top(&p->row, chunk), value_of(p->best), p->row.scale);
    p->masses[chunk] = mass;
    own += mass;
  }
  return block_scan(p->exchange, own);
}

// Before a tally over the live chunks: the others hold nothing.
FN void start_tally(Picking *p, u64 floor) {
  EACH_OWN_CHUNK(p, chunk) p->masses[chunk] = 0;
  find_live_chunks(p, floor);
}

FN Amounts shares_from(const Picking *p, Values values, u32 chunk, Floor floor) {
  float top = chunk_top(&p->row, chunk);
  Amounts shares;
  EACH(j) {
    u32 share = share_of(values.at[j], top, p->row.scale);
    shares.at[j] = reaches_at(floor, values, chunk, j) ? share : 0;
  }
  return shares;
}

FN u64 sum_of(Amounts amounts) {
  u64 sum = 0;
  EACH(j) sum += amounts.at[j];
  return sum;
}

// The masses of the tokens at or above `floor`.
FN Stretch masses_from(Picking *p, u64 floor) {
  start_tally(p, floor);
  Raw ahead = fetch_live(p, 0);
  ROLLED for (u32 step = 0; step < live_steps(p); step++) {
    u32 chunk = live_chunk(p, step);
    Amounts shares = shares_from(p, read_live(p, step, &ahead), chunk, floor_at(floor));
    u32 sum = team_sum(p->exchange, (u32)sum_of(shares));
    if (LANE == 0 && chunk < p->row.chunks) p->masses[chunk] = sum;
  }
  BARRIER();  // every team's sums are written
  return masses_from_shares(p, false);
}

FN u32 draw_chunk(const Picking *p, Stretch masses, u64 fraction) {
  u64 point = MULTIPLY_HIGH(fraction, masses.total);
  bool is_mine = covers(masses.before, masses.own, point);
  u32 chunk = run_start(p, THREAD);
  if (is_mine)
    for (u64 rest = point - masses.before; rest >= p->masses[chunk];) rest -= p->masses[chunk++];
  return (u32)broadcast(p->exchange, is_mine, chunk, 0).first;
}

// Draws a token of a team's chunk in proportion to `amounts`. Its lane gets its rank, the others 0.
FN u64 draw_in_chunk(const Picking *p, Values values, u32 chunk, Amounts amounts, u64 fraction) {
  u64 own = sum_of(amounts), through = team_scan(p->exchange, own);
  u64 point = MULTIPLY_HIGH(fraction, team_max64(p->exchange, through));
  u64 before = through - own, drawn = 0;
  EACH(j) {
    if (covers(before, amounts.at[j], point)) drawn = rank_at(values, chunk, j);
    before += amounts.at[j];
  }
  return drawn;
}

FN u64 draw_by_share(const Picking *p, u32 chunk, u64 floor, u64 fraction) {
  u64 drawn = 0;
  if (WITH_FIRST_TEAM) {
    Values values = read_chunk(&p->row, chunk);
    Amounts shares = shares_from(p, values, chunk, floor_at(floor));
    drawn = draw_in_chunk(p, values, chunk, shares, fraction);
  }
  return shared_rank(p, drawn);
}

// Top-p works by rejection. A token is in the nucleus if the mass ranked ahead of it is short of
// p. If it is not, only the tokens ahead of it can be, so the next attempt draws from those.
FN u32 pick_chunked(Picking *p) {
  Stretch masses = {0, 0, 0};
  if (p->row.flags & FLAG_SUMMED) masses = masses_from_shares(p, true);
  u64 wanted = top_p_mass(p, masses.total), floor = min_p_floor(p), drawn = 0;

  for (u32 attempt = 0;; attempt++) {
    if (attempt > 0 || p->row.flags & FLAG_MIN_P) masses = masses_from(p, floor);
    if (attempt > 0 && masses.total < wanted) break;
    Pair fractions = randoms(p, p->row.record->draw, attempt);
    u32 chunk = first_team_only(draw_chunk(p, masses, fractions.first));
    drawn = draw_by_share(p, chunk, floor, fractions.second);
    if (!(p->row.flags & FLAG_TOP_P)) break;
    floor = drawn + 1;
  }
  return id_of(drawn);
}
