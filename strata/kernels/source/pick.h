// The second kernel: it picks each row's token, and the window's rows agree on its verdict.

// A window's ballot: a bit for each row that ends the run of accepted drafts, and two counts.
#define BALLOT_FLAGGED (1u << 8)
#define BALLOT_CAST (1u << 16)

// Only the first thread's is sure to be right.
typedef struct {
  i32 token, status;
} Outcome;

FN Outcome decide(Picking *p) {
  Outcome outcome = {NO_TOKEN, STATUS_OK};
  if (GUARD && (u32)(p->best >> 32) == FLAGGED_KEY) {
    outcome.status = STATUS_NONFINITE;
  } else if (p->best < LOWEST_RANK) {
    outcome.status = STATUS_EMPTY;
  } else if (p->row.flags & FLAG_GREEDY) {
    if (WITH_FIRST_TEAM) outcome.token = pick_greedy(p);
  } else if (!(p->row.flags & FLAG_RANKED)) {
    outcome.token = pick_chunked(p);
  } else {
    Pool pool = keep_top_k(p, p->row.record->top_k);
    if (p->crew == 0) return outcome;
    outcome.token = pick_ranked(p, pool);
    if (p->crew == 0 || !(p->row.flags & (FLAG_EXPORT | FLAG_JUDGE))) return outcome;
    BARRIER();  // the first thread has written what was kept
    Cut kept = p->block->kept;
    if (p->row.flags & FLAG_EXPORT) export_probabilities(p, kept);
    if (p->row.flags & FLAG_JUDGE) {
      u64 drafted = drafted_total(p);
      outcome.token = drafted ? (i32)judge(p, kept, drafted, outcome.token) : NO_TOKEN;
      outcome.status = drafted ? STATUS_OK : STATUS_BAD_PROBABILITIES;
    }
  }
  return outcome;
}

// Whether the row may have to be read again on a scale that a crew would share.
FN bool may_need_crew(const Row *row) {
#ifdef FENCE_DEVICE
  if (row->flags & FLAG_RANKED) return row->record->top_k > WORTH_SHARING * TEAMS;
  return row->flags & (FLAG_TOP_P | FLAG_MIN_P) && !(row->flags & FLAG_GREEDY);
#else
  return false;
#endif
}

// Adds this row to its window's ballot. The row that comes last gets the whole of it, in the one
// atomic operation, so no block waits for another; the others get 0.
FN u32 cast_ballot(const Row *row, Outcome outcome, GLOBAL u32 *ballot) {
  GLOBAL const Record *record = row->record;
  bool holds = record->index + 1 < record->window_rows && outcome.status == STATUS_OK &&
               (u32)outcome.token == (u32)row->word[1];
  u32 vote = BALLOT_CAST | (holds ? 0 : 1u << record->index);
  if (outcome.status == STATUS_NONFINITE) vote |= BALLOT_FLAGGED;
  if (record->window_rows == 1) return vote;

  u32 whole = ADD_GLOBAL(ballot, vote) + vote;
  if (whole / BALLOT_CAST < record->window_rows) return 0;
  ADD_GLOBAL(ballot, 0u - whole);  // empty again for the next launch
  return whole;
}

FN i32 accepted_drafts(u32 ballot) {
  return ballot % BALLOT_CAST >= BALLOT_FLAGGED ? -1 : (i32)POPCOUNT(~ballot & (ballot - 1));
}

// Results go to the device, for its next kernel, and to mapped host memory.
KERNEL(THREADS) void strata_pick(ROW_PARAMETERS, i64 crew, GLOBAL u64 *scratch,
                                 GLOBAL Counters *counters, GLOBAL i32 *results,
                                 GLOBAL Scores *host_scores) {
  SHARED Block block;
  Picking p;
  p.row = OPEN_ROW();
  AWAIT_LAST_KERNEL();
  u64 own_best = best_chunk_from(&p.row, THREAD, THREADS);
  p.crew = may_need_crew(&p.row) ? (u32)crew : 1;
  if (BLOCK_X >= p.crew || !(p.row.flags & FLAG_ACTIVE)) return;
  p.block = &block;
  p.exchange = &block.exchange;
  p.masses = scratch + ROW_NUMBER * p.row.chunks;
  p.pooled = scratch + max_rows * p.row.chunks + ROW_NUMBER * LIST_SIZE;
  p.counters = counters + ROW_NUMBER;
  p.common_bins = (GLOBAL CommonBins *)(counters + max_rows) + ROW_NUMBER;
  find_best(&p, own_best);

  Outcome outcome = decide(&p);
  if (p.crew == 0 || (p.crew > 1 && BLOCK_X > 0)) return;
  p.crew = 1;

  if (THREAD == 0) {
    i64 window = ROW_NUMBER - p.row.record->index;
    u32 ballot = cast_ballot(&p.row, outcome, &counters[window].ballot);
    GLOBAL i32 *host_results = (GLOBAL i32 *)(host_scores + max_rows);
    i64 token_at = RESULT_TOKEN * max_rows + ROW_NUMBER;
    i64 status_at = RESULT_STATUS * max_rows + ROW_NUMBER;
    i64 accepted_at = RESULT_ACCEPTED * max_rows + window;
    host_results[token_at] = results[token_at] = outcome.token;
    host_results[status_at] = results[status_at] = outcome.status;
    if (ballot) host_results[accepted_at] = results[accepted_at] = accepted_drafts(ballot);
  }
  if (p.row.flags & FLAG_LOGPROBS && outcome.status == STATUS_OK)
    score(&p, host_scores + ROW_NUMBER, outcome.token);
}
