// The first kernel reads every logit once, on as many blocks as the row has work for. It checks
// them and leaves a Summary of each chunk, from which the second kernel knows what to read again.

FN Summary summarise(const Row *row, LOCAL Exchange *exchange, Raw raw, u32 chunk) {
  Values unchanged = unpack(raw);
  Values values = adjusted(row, unchanged, first_token(chunk));
  u32 key = top_key(values);
#if GUARD
  if (any_nonfinite(row, unchanged)) key = FLAGGED_KEY;
#endif
  Summary summary = {team_max(exchange, key), 0};
  if (row->flags & FLAG_SUMMED) {
    float top = fmax(value_of_key(summary.top), -HUGE_FLOAT);  // -inf less -inf would be NaN
    u32 shares = 0;
    EACH(j) shares += share_of(values.at[j], top, row->scale);
    summary.shares = team_sum(exchange, shares);
  }
  return summary;
}

KERNEL(SCAN_THREADS) void strata_scan(ROW_PARAMETERS) {
  SHARED Exchange exchange;
  Row row = OPEN_ROW();
  u32 first_chunk = (BLOCK_X * (SCAN_THREADS / TEAM_SIZE) + TEAM) * SCAN_STEPS;

  // Every load is under way before the first is used: the scan is bound by memory.
  Raw raw[SCAN_STEPS];
  UNROLL for (u32 step = 0; step < SCAN_STEPS; step++)
    raw[step] = fetch(&row, first_token(first_chunk + step));

  UNROLL for (u32 step = 0; step < SCAN_STEPS; step++) {
    u32 chunk = first_chunk + step;
    Summary summary = summarise(&row, &exchange, raw[step], chunk);
    if (LANE == 0 && chunk < row.chunks) row.summaries[chunk] = summary;
  }
}
