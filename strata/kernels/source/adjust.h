// From raw logits to the values that are ranked: masks, biases and penalties.
// They go by octets: eight tokens, which share a byte of the mask and of each table.

#define EACH_OF_8(j) UNROLL for (u32 j = 0; j < 8; j++)
#define EACH_OCTET(j) UNROLL for (u32 j = 0; j < PER_LANE; j += 8)

// With no guard NaN and +inf take the top, as in an argmax, so that a pick stays in the vocabulary.
FN float tamed(float value) { return GUARD || value < HUGE_FLOAT ? value : HUGE_FLOAT; }

FN u32 mask_byte(const Row *row, u32 token) {
  if (!(row->flags & FLAG_MASK)) return 0xff;
  return ((GLOBAL const unsigned char *)row->attachments)[row->record->mask_at + token / 8];
}

// Tokens that are masked or past the row's end become -inf.
FN Values masked(const Row *row, Raw raw, u32 first) {
  Values values = unpack(raw);
  EACH(j) values.at[j] = tamed(values.at[j]);
  if (first + PER_LANE <= row->vocab && !(row->flags & FLAG_MASK)) return values;
  EACH_OCTET(j) {
    u32 start = first + j, allowed = 0;
    if (start < row->vocab)
      allowed = mask_byte(row, start) & ((1u << smaller(row->vocab - start, 8)) - 1);
    EACH_OF_8(i) values.at[j + i] = allowed >> i & 1 ? values.at[j + i] : MINUS_INFINITY;
  }
  return values;
}

// The drafts before a row count as its history. They are the words up to its own.
FN u32 earlier_drafts(const Row *row) {
  return row->flags & FLAG_PENALISED ? row->record->index : 0;
}

FN u32 earlier_draft(const Row *row, u32 back) { return (u32)*(row->word - back); }
#define EACH_EARLIER(row, back) ROLLED for (u32 back = 0; back < earlier_drafts(row); back++)

FN u32 lowest_bit(u32 bits) { return bits & (0u - bits); }

// Indexing by a variable would move the values out of their registers.
FN float value_at_bit(const float *octet, u32 bit) {
  float value = octet[0];
  EACH_OF_8(i) value = bit & 1u << i ? octet[i] : value;
  return value;
}

FN u32 bit_in_octet(u32 token, u32 first) { return token - first < 8 ? 1u << (token - first) : 0; }

FN float bias_of(const Row *row, u32 token, u32 biased) {
  if (!(biased >> token % 32 & 1)) return 0.0f;
  u32 first = ((GLOBAL const BiasIndex *)biases_of(row))[token / 32].first_bias;
  u32 before = POPCOUNT(biased & ((1u << token % 32) - 1));
  return ((GLOBAL const float *)biases_of(row))[first + before];
}

// With no frequency penalty, any count above 0 has the same effect.
FN u32 uses_of(const Row *row, u32 token, u32 marks, u32 drafted) {
  u32 uses = marks >> (8 + token % 8) & 1, counts_at = (row->vocab + 31) / 32 * 2;
  if (uses && row->flags & FLAG_COUNTED)
    uses = smaller(((GLOBAL const u32 *)history_of(row))[counts_at + token], MAX_COUNT);
  if (drafted) {
    EACH_EARLIER(row, back) uses += earlier_draft(row, back) == token;
  }
  return uses;
}

FN float edited_value(const Row *row, float value, u32 token, float bias, bool is_seen, u32 uses) {
  GLOBAL const Record *record = row->record;
  float ban = token == record->ban ? record->ban_bias : 0.0f;
  float biased = value + bias + ban;
  float factor = biased < 0.0f ? record->repetition : record->repetition_inverse;
  float penalty = (float)uses * record->frequency + record->presence;
  float scaled = is_seen ? biased * factor : biased;
  float result = settle(uses ? scaled - penalty : scaled);
  bool is_neutral = bias == 0.0f && ban == 0.0f && !is_seen;
  return is_neutral ? value : biased < -HUGE_FLOAT ? biased : result;
}

// Which of an octet's tokens are edited, and why.
typedef struct {
  u32 drafted, seen, moved;  // the last by a bias or the ban
} Edited;

FN Edited edited_in(const Row *row, Raw raw, u32 first, u32 j) {
  Edited edited = {0, 0, raw.biased[j / 8] >> (first + j) % 32 & 0xff};
  EACH_EARLIER(row, back) edited.drafted |= bit_in_octet(earlier_draft(row, back), first + j);
  edited.seen = (raw.marks[j / 8] & 0xff) | edited.drafted;
  if (row->flags & FLAG_BANNED) edited.moved |= bit_in_octet(row->record->ban, first + j);
  return edited;
}

// A token that lies below `bar` is spared its penalties.
FN void edit(const Row *row, Values *values, Raw raw, u32 first, float bar) {
  EACH_OCTET(j) {
    float *octet = values->at + j;
    Edited edited = edited_in(row, raw, first, j);
    u32 pending = edited.seen;
    EACH_OF_8(i) pending &= octet[i] < bar ? ~(1u << i) : ~0u;
    ROLLED for (pending |= edited.moved; pending; pending &= pending - 1) {
      u32 bit = lowest_bit(pending), token = first + j + POPCOUNT(bit - 1);
      u32 uses = uses_of(row, token, raw.marks[j / 8], edited.drafted & bit);
      float bias = bias_of(row, token, raw.biased[j / 8]), value = value_at_bit(octet, bit);
      value = edited_value(row, value, token, bias, edited.seen & bit, uses);
      EACH_OF_8(i) octet[i] = bit & 1u << i ? value : octet[i];
    }
  }
}

FN Values adjusted(const Row *row, Raw raw, u32 first) {
  Values values = masked(row, raw, first);
  if (row->flags & FLAGS_EDITED) edit(row, &values, raw, first, MINUS_INFINITY);
  return values;
}

FN Values read_chunk(const Row *row, u32 chunk) {
  return adjusted(row, fetch(row, first_token(chunk)), first_token(chunk));
}

FN u64 rank_at(Values values, u32 chunk, u32 j) {
  return rank_of(key_of(values.at[j]), first_token(chunk) + j);
}

FN bool reaches_at(Floor floor, Values values, u32 chunk, u32 j) {
  return values.at[j] >= least_value(floor, first_token(chunk) + j);
}
