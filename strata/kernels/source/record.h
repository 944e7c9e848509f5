// What the kernels are told about a row.

// Mirrors RECORD in batch.py. It is read from memory, so a recorded launch follows new values.
typedef struct {
  u64 top_p;  // a fraction of 2^64
  u32 top_k;  // the vocabulary's size if off
  float scale, min_p_margin, repetition, repetition_inverse, frequency, presence;
  u32 flags;
  u64 seed, position;
  unsigned short draw;
  unsigned short earlier_drafts;  // how many drafts count as this row's history
  u32 ban;
  float ban_bias;
  u32 index, window_rows;  // this row's place in its window
  u32 drafts[MAX_DRAFTS];
  i64 edits_at, mask_at, probabilities_at;  // bytes from `attachments`
} Record;

// What the scan leaves for each chunk of 256 tokens.
typedef struct {
  u32 top;     // the key of its largest value, or FLAGGED_KEY
  u32 shares;  // their sum, if the row is SUMMED
} Summary;

#if LOGIT_TYPE == FLOAT32
typedef u32 Logit;
#else
typedef unsigned short Logit;
#endif

typedef struct {
  GLOBAL const Logit *logits;
  i64 stride;
  u32 vocab, chunks;
  GLOBAL const Record *record;
  u32 flags;
  float scale;
  GLOBAL char *attachments, *edits;
  GLOBAL Summary *summaries;
} Row;

// Both kernels start with these. A grid is at most 65,535 rows high, hence `first_row`.
#define ROW_PARAMETERS                                                                 \
  GLOBAL const Logit *logits, GLOBAL char *attachments, i64 first_row, i64 row_stride, \
      i64 stride, i64 vocab, GLOBAL const Record *records, GLOBAL Summary *summaries
#define ROW_NUMBER (first_row + BLOCK_Y)
#define OPEN_ROW() \
  open_row(logits, attachments, ROW_NUMBER, row_stride, stride, vocab, records, summaries)

FN Row open_row(ROW_PARAMETERS) {
  Row row;
  row.logits = logits + first_row * row_stride;
  row.stride = stride;
  row.vocab = (u32)vocab;
  row.chunks = (row.vocab + CHUNK - 1) / CHUNK;
  row.record = records + first_row;
  row.flags = row.record->flags;
  row.scale = row.record->scale;
  row.attachments = attachments;
  row.edits = attachments + row.record->edits_at;
  row.summaries = summaries + first_row * row.chunks;
  return row;
}
