// The first kernel reads every logit once, on as many blocks as the row has work for. It checks
// them and leaves a Summary of each chunk, from which the second kernel knows what to read again.

// The scan needs no token in its place, so it deals a chunk's edits evenly over the lanes. That is
// several times less work than `adjusted`, where every lane waits for the one with most edits.
typedef struct {
  u32 first, end;
} Places;

#define EACH_EDIT(place, places) \
  ROLLED for (u32 place = places.first + LANE; place < places.end; place += TEAM_SIZE)

FN Places edits_in(const Row *row, LOCAL Exchange *exchange, Raw raw, u32 chunk) {
  Places places = {0, 0};
  if (row->flags & FLAG_EDITS) {
    u32 count = 0;
    EACH_OCTET(j) count += POPCOUNT(edited_byte(raw, first_token(chunk), j));
    count = team_sum(exchange, count);
    if (count) places.first = edit_index(row, chunk * CHUNK).first_edit;
    places.end = places.first + count;
  }
  return places;
}

FN float value_of_edit(const Row *row, u32 chunk, u32 place) {
  Edit edit = edit_at(row, place);
  u32 token = token_of(edit, chunk);
  float value = tamed(float_of_logit(row->logits[token * (DENSE ? 1 : row->stride)]));
  bool is_allowed = mask_byte(row, token) >> token % 8 & 1;
  return is_allowed ? edited_value(row, value, edit, token) : MINUS_INFINITY;
}

FN void summarise(const Row *row, LOCAL Exchange *exchange, Raw raw, u32 chunk) {
  bool is_flagged = GUARD && any_nonfinite(row, unpack(raw));
  Values values = masked(row, raw, first_token(chunk), true);
  Places edits = edits_in(row, exchange, raw, chunk);

  float top = values.at[0];
  EACH(j) top = fmax(top, values.at[j]);
  EACH_EDIT(place, edits) top = fmax(top, value_of_edit(row, chunk, place));
  Summary summary = {team_max(exchange, is_flagged ? FLAGGED_KEY : key_of(top)), 0};

  if (row->flags & FLAG_SUMMED) {
    top = fmax(value_of_key(summary.top), -HUGE_FLOAT);  // -inf less -inf would be NaN
    u32 shares = 0;
    EACH(j) shares += share_of(values.at[j], top, row->scale);
    EACH_EDIT(place, edits) shares += share_of(value_of_edit(row, chunk, place), top, row->scale);
    summary.shares = team_sum(exchange, shares);
  }
  if (LANE == 0 && chunk < row->chunks) row->summaries[chunk] = summary;
}

// Each team takes `steps` consecutive chunks.
KERNEL(SCAN_THREADS) void strata_scan(ROW_PARAMETERS, i64 steps) {
  SHARED Exchange exchange;
  Row row = OPEN_ROW();
  u32 chunk = (BLOCK_X * (SCAN_THREADS / TEAM_SIZE) + TEAM) * (u32)steps;
  ROLLED for (i32 left = (i32)steps; left > 0; left -= 2, chunk += 2) {
    // Two chunks' loads are under way at once, since the scan is bound by memory.
    Raw raw = fetch(&row, first_token(chunk));
    Raw next = fetch(&row, first_token(left > 1 ? chunk + 1 : NO_CHUNK));
    summarise(&row, &exchange, raw, chunk);
    if (left > 1) summarise(&row, &exchange, next, chunk + 1);
  }
}
