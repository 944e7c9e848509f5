// A pick by rank among more candidates than are worth sorting. Its steps, which are three cuts and
// the draw, each look for one token.

#define STEP_TOP_K 0
#define STEP_TOP_P 1
#define STEP_MIN_P 2
#define STEP_DRAW 3
#define STEPS 4

FN u32 measure_of(u32 step) {
  return step == STEP_TOP_K ? BY_COUNT : step == STEP_MIN_P ? BY_RANK : BY_MASS;
}

// `mass` is what the steps before it have kept.
FN u64 point_of(const Picking *p, u32 step, u64 mass) {
  return step == STEP_TOP_K   ? p->row.record->top_k - 1
         : step == STEP_TOP_P ? top_p_mass(p, mass) - 1
         : step == STEP_MIN_P ? min_p_floor(p)
                              : MULTIPLY_HIGH(p->block->fractions.first, mass);
}

FN bool is_in(Span span, u32 bin) { return span.first <= bin && bin < span.end; }

FN u64 tokens_in(const Picking *p, Span span) {
  return before_bin(&p->block->amounts, span.end) - before_bin(&p->block->amounts, span.first);
}

// One block reads the row again, which is the slowest part. So it tries to do that once for all
// steps: the histogram alone tells the kept mass, and so where they end, to within a few bins.
FN void foresee_steps(const Picking *p) {
  LOCAL Block *block = p->block;
  u64 most = before_bin(&block->masses, BINS), least = most;
  Span span;
  Listing listing = {{0, 0}, {0, BINS}};
  ROLLED for (u32 step = 0; step < STEPS; step++) {
    bool is_taken = step == STEP_TOP_K   ? holds_more_than_k(p)
                    : step == STEP_TOP_P ? p->row.flags & FLAG_TOP_P
                    : step == STEP_MIN_P ? p->row.flags & FLAG_MIN_P
                                         : true;
    if (is_taken) {
      span.first = span.end = bin_of_cut(p, measure_of(step), point_of(p, step, least));
      if (before_bin(&block->masses, span.first) < most) {
        span.end = bin_of_cut(p, measure_of(step), point_of(p, step, most)) + 1;
        listing.all.end = larger(listing.all.end, span.end);
        if (step != STEP_DRAW) listing.but.end = smaller(listing.but.end, span.first);
      }
      least = smaller64(least, before_bin(&block->masses, span.first));
      most = smaller64(most, before_bin(&block->masses, span.end));
    }
  }
  listing.all.first = span.first, listing.but.first = span.end;
  listing.but.end = larger(smaller(listing.but.end, listing.all.end), span.end);
  bool fits = tokens_in(p, listing.all) - tokens_in(p, listing.but) <= LIST_SIZE;
  if (!fits || block->bins.width == 0.0f) listing.all.end = 0;
  if (THREAD == 0) block->listing = listing;
}

// The least value that is too high for `bin`, if the bins go by value.
FN float value_over(const Picking *p, u32 bin) {
  return threshold_of((u32)(bin_ceiling(p, bin) >> 32));
}

// Makes `pool` this bin, and lists it unless that has been done. At first the pool has no ceiling.
FN void open_bin(Picking *p, Pool *pool, u32 bin) {
  Listing listing = p->block->listing, alone = {{bin, bin + 1}, {bin, bin}};
  bool is_within = is_in(listing.all, bin) && !is_in(listing.but, bin);
  if (!is_within || pool->ceiling == NO_CEILING) {
    empty_lists(p);
    if (!is_within) listing = alone;
    if (THREAD == 0) p->block->listing = listing;
    Gap gap = {value_over(p, listing.but.end), value_over(p, listing.but.first)};
    *pool = gather(p, bin_ceiling(p, listing.all.end), bin_ceiling(p, listing.all.first), gap);
  }
  pool->floor = bin_ceiling(p, bin + 1), pool->ceiling = bin_ceiling(p, bin);
}

// It lies in block memory, since registers are short.
FN void keep(const Picking *p, u64 rank, u64 mass) {
  Cut kept = {rank, mass};
  if (THREAD == 0) p->block->kept = kept;
  BARRIER();  // it is written
}

// A loop keeps the code small.
FN u32 pick_among_many(Picking *p, Pool pool) {
  LOCAL Block *block = p->block;
  u32 step = STEP_TOP_K;
  bool has_histogram = !is_listed(&pool);
  if (has_histogram) {
    take_histogram(p);
    if (p->crew == 0) return 0;
    foresee_steps(p);
    if (!holds_more_than_k(p)) step++;
    keep(p, block->bins.floor, before_bin(&block->masses, BINS));
  }
  ROLLED for (;; step++) {
    if (step == STEP_TOP_P && !(p->row.flags & FLAG_TOP_P)) step++;
    if (step == STEP_MIN_P && min_p_floor(p) <= block->kept.rank) step++;
    u32 by = measure_of(step), bin = 0;
    if (has_histogram) {
      bin = bin_of_cut(p, by, point_of(p, step, block->kept.mass));
      open_bin(p, &pool, bin);
    }
    u64 point = point_of(p, step, block->kept.mass);
    if (by != BY_RANK) {
      point -= before_bin(running_sums(p, by), bin);
      if (by == BY_COUNT) point = smaller64(point, pool.count - 1);
      if (has_histogram) BARRIER();  // the counts are no longer read
      point = find(p, &pool, point, by == BY_MASS);
    }
    if (step == STEP_DRAW) return id_of(point);
    pool.floor = point;
    keep(p, point, before_bin(&block->masses, bin) + mass_of_pool(p, &pool));
  }
}
