// From raw logits to the values that are ranked. A team reads a chunk, each lane a part.

#define PER_LANE (CHUNK / TEAM_SIZE)
#define EACH(j) UNROLL for (u32 j = 0; j < PER_LANE; j++)
#define EACH_OF_8(j) UNROLL for (u32 j = 0; j < 8; j++)
#define WHOLE_OCTET 0xffu
#define FLAG_ADJUSTED (FLAG_EDITS | FLAG_BAN | FLAG_PENALTIES)
#define PER_WORD (4 / (u32)sizeof(Logit))
#define RAW_WORDS (PER_LANE / PER_WORD)

// A lane's logits as they lie in memory. Unpacking waits for the load, so it is a separate step.
typedef struct {
  u32 words[RAW_WORDS];
} Raw;

typedef struct {
  float at[PER_LANE];
} Values;

// An edit table starts with an entry for every 32 tokens; an Edit for each set bit follows.
typedef struct {
  u32 edited, first_edit;
} EditIndex;

typedef struct {
  float bias;
  u32 history;  // SEEN, and the count in the reply
} Edit;

FN u32 first_token(u32 chunk) { return chunk * CHUNK + LANE * PER_LANE; }

// Tokens past the row's end read as 0, which passes the check; `adjusted` masks them.
// A DENSE build is for rows in which every lane's part is whole and aligned, or absent.
FN Raw fetch(const Row *row, u32 first) {
  Raw raw;
  UNROLL for (u32 word = 0; word < RAW_WORDS; word++) raw.words[word] = 0;
  bool is_aligned = DENSE || (row->stride == 1 && (size_t)row->logits % 16 == 0);
  if (is_aligned && first + PER_LANE <= row->vocab) {
    UNROLL for (u32 word = 0; word < RAW_WORDS; word += 4) {
      uint4 loaded = ((GLOBAL const uint4 *)(row->logits + first))[word / 4];
      raw.words[word] = loaded.x, raw.words[word + 1] = loaded.y;
      raw.words[word + 2] = loaded.z, raw.words[word + 3] = loaded.w;
    }
  } else if (!DENSE) {
    i64 at = first * row->stride;
    EACH(j) {
      u32 logit = first + j < row->vocab ? row->logits[at] : 0;
      raw.words[j / PER_WORD] |= logit << j % PER_WORD * 16;
      at += row->stride;
    }
  }
  return raw;
}

FN float float_of_half(u32 bits) {
#ifdef HALF_TO_FLOAT
  return HALF_TO_FLOAT(bits);
#else
  u32 magnitude = bits & 0x7fff;
  u32 widened = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  if (magnitude < 0x400) widened = BITS_OF((float)magnitude * (1.0f / (1 << 24)));
  return FLOAT_OF(widened | (bits & 0x8000) << 16);
#endif
}

FN Values unpack(Raw raw) {
  Values values;
  EACH(j) {
    u32 word = raw.words[j / PER_WORD];
#if LOGIT_TYPE == FLOAT32
    values.at[j] = FLOAT_OF(word);
#elif LOGIT_TYPE == BFLOAT16
    values.at[j] = FLOAT_OF(j % 2 ? word & 0xffff0000u : word << 16);
#else
    values.at[j] = float_of_half(j % 2 ? word >> 16 : word & 0xffff);
#endif
  }
  return values;
}

// As integers, +inf and positive NaN are the largest signed values, the negative ones unsigned.
FN bool any_nonfinite(const Row *row, Values values) {
  i32 as_signed = 0;
  u32 as_unsigned = 0;
  EACH(j) {
    u32 bits = BITS_OF(values.at[j]);
    as_signed = (i32)bits > as_signed ? (i32)bits : as_signed;
    as_unsigned = larger(bits, as_unsigned);
  }
  u32 lowest_bad = MINUS_INFINITY_BITS + (row->flags & FLAG_ALLOW_MINUS_INFINITY ? 1 : 0);
  return as_signed >= (i32)EXPONENT_BITS || as_unsigned >= lowest_bad;
}

// How many of the window's drafts count as this row's history.
FN u32 earlier_drafts(const Row *row) {
  return row->flags & FLAG_PENALTIES ? row->record->index : 0;
}

FN float edited_value(const Row *row, float value, u32 token, Edit edit) {
  GLOBAL const Record *record = row->record;
  if (value < -HUGE_FLOAT || edit.bias < -HUGE_FLOAT) return MINUS_INFINITY;
  ROLLED for (u32 draft = 0; draft < earlier_drafts(row); draft++)
    if (record->drafts[draft] == token) edit.history = (edit.history | SEEN) + 1;

  value = settle(settle(value) + edit.bias);
  if (token == record->ban) value = settle(value + record->ban_bias);
  if (edit.history == 0) return value;
  value = settle(value * (value < 0.0f ? record->repetition : record->repetition_inverse));
  if (edit.history == SEEN) return value;
  float count = (float)(edit.history & ~SEEN);
  return settle(value - settle(settle(count * record->frequency) + record->presence));
}

FN u32 bit_in_octet(u32 token, u32 first) { return token - first < 8 ? 1u << (token - first) : 0; }

FN void edit_octet(const Row *row, float *octet, u32 first) {
  GLOBAL char *table = row->attachments + row->record->edits_at;
  EditIndex index = {0, 0};
  if (row->flags & FLAG_EDITS) index = ((GLOBAL const EditIndex *)table)[first / 32];
  u32 listed = index.edited >> first % 32 & WHOLE_OCTET;
  u32 next_edit = index.first_edit + POPCOUNT(index.edited & ((1u << first % 32) - 1));

  u32 pending = listed | bit_in_octet(row->record->ban, first);
  ROLLED for (u32 draft = 0; draft < earlier_drafts(row); draft++)
    pending |= bit_in_octet(row->record->drafts[draft], first);

  ROLLED for (; pending; pending &= pending - 1) {
    u32 place = POPCOUNT(~pending & (pending - 1));
    Edit edit = {0.0f, 0};
    if (listed >> place & 1) edit = ((GLOBAL const Edit *)table)[next_edit++];
    // Indexing by `place` would move the values out of their registers.
    float value = 0.0f;
    EACH_OF_8(j) value = j == place ? octet[j] : value;
    value = edited_value(row, value, first + place, edit);
    EACH_OF_8(j) octet[j] = j == place ? value : octet[j];
  }
}

// Eight tokens, which share a byte of the mask.
FN void adjust_octet(const Row *row, float *octet, u32 first) {
  u32 allowed = first < row->vocab ? (1u << smaller(row->vocab - first, 8)) - 1 : 0;
  if (allowed && row->flags & FLAG_MASK)
    allowed &= ((GLOBAL const unsigned char *)row->attachments)[row->record->mask_at + first / 8];
  if (allowed != WHOLE_OCTET) {
    EACH_OF_8(j) octet[j] = allowed >> j & 1 ? octet[j] : MINUS_INFINITY;
  }
  if (allowed && row->flags & FLAG_ADJUSTED) edit_octet(row, octet, first);
}

// Masked, biased and penalised. A token that is out, or past the row's end, is -inf.
FN Values adjusted(const Row *row, Values values, u32 first) {
#if !GUARD
  // NaN and +inf take the top, as in an argmax, so that the pick stays inside the vocabulary.
  EACH(j) values.at[j] = values.at[j] < HUGE_FLOAT ? values.at[j] : HUGE_FLOAT;
#endif
  if (first + PER_LANE > row->vocab || row->flags & (FLAG_MASK | FLAG_ADJUSTED)) {
    UNROLL for (u32 j = 0; j < PER_LANE; j += 8) adjust_octet(row, values.at + j, first + j);
  }
  return values;
}

FN Values read_chunk(const Row *row, u32 chunk) {
  return adjusted(row, unpack(fetch(row, first_token(chunk))), first_token(chunk));
}

FN u64 rank_at(Values values, u32 chunk, u32 j) {
  return rank_of(key_of(values.at[j]), first_token(chunk) + j);
}

FN u32 top_key(Values values) {
  float top = values.at[0];
  EACH(j) top = fmax(top, values.at[j]);
  return key_of(top);
}
