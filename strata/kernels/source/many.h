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

FN u64 tokens_in(const Picking *p, Span span) {
  return before_bin(&p->block->amounts, span.end) - before_bin(&p->block->amounts, span.first);
}

// Sets `spans` to the bins in which the steps can end, and returns how many tokens they hold. The
// histogram alone tells the kept mass to within a few bins.
FN u64 foresee_steps(const Picking *p) {
  LOCAL Block *block = p->block;
  u64 most = before_bin(&block->masses, BINS), least = most;
  Span cuts = {BINS, 0}, span;
  ROLLED for (u32 step = 0; step < STEPS; step++) {
    bool is_taken = step == STEP_TOP_K   ? holds_more_than_k(p)
                    : step == STEP_TOP_P ? p->row.flags & FLAG_TOP_P
                    : step == STEP_MIN_P ? p->row.flags & FLAG_MIN_P
                                         : true;
    if (is_taken) {
      span.first = span.end = bin_of_cut(p, measure_of(step), point_of(p, step, least));
      if (before_bin(&block->masses, span.first) < most)
        span.end = bin_of_cut(p, measure_of(step), point_of(p, step, most)) + 1;
      least = smaller64(least, before_bin(&block->masses, span.first));
      most = smaller64(most, before_bin(&block->masses, span.end));
      if (step != STEP_DRAW && span.first < span.end)
        cuts.first = smaller(cuts.first, span.first), cuts.end = larger(cuts.end, span.end);
    }
  }
  cuts.first = smaller(cuts.first, cuts.end);
  if (THREAD == 0) block->spans[0] = cuts, block->spans[1] = span;
  return tokens_in(p, cuts) + tokens_in(p, span);
}

// Whether the draw too would read much of the row. In a peaked row it reads a few chunks.
FN bool reads_much_twice(const Picking *p) {
  BARRIER();  // the spans are written
  return before_bin(&p->block->amounts, p->block->spans[1].end) > p->row.chunks / 2;
}

// The least value that is too high for `bin`, if the bins go by value.
FN float value_over(const Picking *p, u32 bin) {
  return bin ? threshold_of((u32)(bin_ceiling(p, bin) >> 32)) : FLOAT_OF(EXPONENT_BITS);
}

// One block reads the row again, which is the slowest part. So it does that once for all steps.
FN u32 list_spans(Picking *p) {
  empty_lists(p);  // and the spans are written
  float from[2], under[2];
  u32 end = 0;
  UNROLL for (u32 at = 0; at < 2; at++) {
    Span span = p->block->spans[at];
    from[at] = value_over(p, span.end), under[at] = value_over(p, span.first);
    end = larger(end, span.end);
  }
  find_live_chunks(p, bin_ceiling(p, end));
  Walk walk = walk_from(p, 0);
  ROLLED while (walk.chunk < p->row.chunks) {
    u32 first = first_token(walk.chunk);
    Values values = read_on(p, &walk);
    EACH_OCTET(j) {
      u32 pending = 0;
      EACH_OF_8(i) {
        bool is_in = false;
        UNROLL for (u32 at = 0; at < 2; at++)
          is_in |= (values.at[j + i] >= from[at]) & (values.at[j + i] < under[at]);
        pending |= is_in ? 1u << i : 0;
      }
      list_octet(p, values.at + j, first + j, pending);
    }
  }
  BARRIER();  // the list is whole
  return p->block->list_count;
}

// Makes `pool` this bin. Returns whether the list still holds the spans.
FN bool open_bin(Picking *p, Pool *pool, u32 step, u32 bin, bool has_spans) {
  u64 floor = bin_ceiling(p, bin + 1), ceiling = bin_ceiling(p, bin);
  LOCAL const Span *span = &p->block->spans[step == STEP_DRAW];
  if (has_spans && span->first <= bin && bin < span->end) {
    pool->floor = floor, pool->ceiling = ceiling;
  } else if (ceiling != pool->ceiling) {
    empty_lists(p);
    *pool = gather(p, floor, ceiling);
    return false;
  }
  return has_spans;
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
  bool has_histogram = !is_listed(&pool), has_spans = false;
  if (has_histogram) {
    take_histogram(p);
    if (p->crew == 0) return 0;
    has_spans = block->bins.width != 0.0f && foresee_steps(p) <= LIST_SIZE;
    has_spans = has_spans && reads_much_twice(p);
    if (has_spans && !(p->row.flags & (FLAG_MASK | FLAGS_EDITED))) {
      Picking plain = *p;  // as in `gather`
      plain.row.flags = 0, plain.crew = 1;
      pool.count = list_spans(&plain);
      p->live_count = plain.live_count;
    } else if (has_spans) {
      pool.count = list_spans(p);
    }
    if (!holds_more_than_k(p)) step++;
    keep(p, block->bins.floor, before_bin(&block->masses, BINS));
  }
  ROLLED for (;; step++) {
    if (step == STEP_TOP_P && !(p->row.flags & FLAG_TOP_P)) step++;
    if (step == STEP_MIN_P && min_p_floor(p) <= block->kept.rank) step++;
    u32 by = measure_of(step), bin = 0;
    if (has_histogram) {
      bin = bin_of_cut(p, by, point_of(p, step, block->kept.mass));
      has_spans = open_bin(p, &pool, step, bin, has_spans);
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
