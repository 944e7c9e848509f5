// From raw logits to the values that are ranked: masks, biases and penalties.
// They go by octets: eight tokens, which share a byte of the mask and of the edit index.

#define EACH_OF_8(j) UNROLL for (u32 j = 0; j < 8; j++)
#define EACH_OCTET(j) UNROLL for (u32 j = 0; j < PER_LANE; j += 8)

// With no guard NaN and +inf take the top, as in an argmax, so that a pick stays in the vocabulary.
FN float tamed(float value) { return GUARD || value < HUGE_FLOAT ? value : HUGE_FLOAT; }

FN u32 mask_byte(const Row *row, u32 token) {
  if (!(row->flags & FLAG_MASK)) return 0xff;
  return ((GLOBAL const unsigned char *)row->attachments)[row->record->mask_at + token / 8];
}

FN u32 edited_byte(Raw raw, u32 first, u32 j) {
  return raw.edits[j / 8].edited >> (first + j) % 32 & 0xff;
}

// Tokens that are masked or past the row's end become -inf, and edited ones too if `hide_edited`.
FN Values masked(const Row *row, Raw raw, u32 first, bool hide_edited) {
  Values values = unpack(raw);
  EACH(j) values.at[j] = tamed(values.at[j]);
  if (first + PER_LANE <= row->vocab && !(row->flags & (FLAG_MASK | FLAG_EDITS))) return values;
  EACH_OCTET(j) {
    u32 start = first + j, allowed = 0;
    if (start < row->vocab)
      allowed = mask_byte(row, start) & ((1u << smaller(row->vocab - start, 8)) - 1);
    if (hide_edited) allowed &= ~edited_byte(raw, first, j);
    EACH_OF_8(i) values.at[j + i] = allowed >> i & 1 ? values.at[j + i] : MINUS_INFINITY;
  }
  return values;
}

FN Edit edit_at(const Row *row, u32 place) { return ((GLOBAL const Edit *)row->edits)[place]; }
FN u32 token_of(Edit edit, u32 chunk) { return chunk * CHUNK + edit.history_and_offset % CHUNK; }

FN float edited_value(const Row *row, float value, Edit edit, u32 token) {
  GLOBAL const Record *record = row->record;
  u32 history = edit.history_and_offset / CHUNK;
  ROLLED for (u32 draft = 0; draft < record->earlier_drafts; draft++)
    if (record->drafts[draft] == token) history = (history | SEEN) + REPLIED;

  float bias = token == record->ban ? record->ban_bias : 0.0f;
  float biased = value + edit.bias + bias;
  float factor = biased < 0.0f ? record->repetition : record->repetition_inverse;
  float penalty = (float)(history / REPLIED) * record->frequency + record->presence;
  float scaled = history ? biased * factor : biased;
  float result = settle(history >= REPLIED ? scaled - penalty : scaled);
  bool is_neutral = edit.bias == 0.0f && bias == 0.0f && history == 0;
  return is_neutral ? value : biased < -HUGE_FLOAT ? biased : result;
}

FN void edit_octet(const Row *row, float *octet, u32 first, u32 pending, EditIndex index) {
  u32 place = index.first_edit + POPCOUNT(index.edited & ((1u << first % 32) - 1));
  ROLLED for (; pending; pending &= pending - 1) {
    Edit edit = edit_at(row, place++);
    u32 token = token_of(edit, first / CHUNK);
    // Indexing by a variable would move the values out of their registers.
    float value = 0.0f;
    EACH_OF_8(i) value = first + i == token ? octet[i] : value;
    value = edited_value(row, value, edit, token);
    EACH_OF_8(i) octet[i] = first + i == token ? value : octet[i];
  }
}

FN Values adjusted(const Row *row, Raw raw, u32 first) {
  Values values = masked(row, raw, first, false);
  if (row->flags & FLAG_EDITS) {
    EACH_OCTET(j)
      edit_octet(row, values.at + j, first + j, edited_byte(raw, first, j), raw.edits[j / 8]);
  }
  return values;
}

FN Values read_chunk(const Row *row, u32 chunk) {
  return adjusted(row, fetch(row, first_token(chunk)), first_token(chunk));
}

FN u64 rank_at(Values values, u32 chunk, u32 j) {
  return rank_of(key_of(values.at[j]), first_token(chunk) + j);
}

FN bool reaches_at(Floor floor, Values values, u32 chunk, u32 j) {
  return reaches(floor, values.at[j], first_token(chunk) + j);
}
