// Reading and checking logits. A team reads a chunk, each lane a part.

#define PER_LANE (CHUNK / TEAM_SIZE)
#define EACH(j) UNROLL for (u32 j = 0; j < PER_LANE; j++)
#define NO_CHUNK (MAX_VOCAB / CHUNK)  // reads as all -inf
#define PER_WORD (4 / (u32)sizeof(Logit))
#define RAW_WORDS (PER_LANE / PER_WORD)

typedef struct {
  float at[PER_LANE];
} Values;

// An edit table starts with an entry for every 32 tokens; an Edit for each set bit follows.
typedef struct {
  u32 edited, first_edit;
} EditIndex;

typedef struct {
  float bias;
  u32 history_and_offset;  // history * CHUNK + the token's place in its chunk
} Edit;

// A lane's part as it lies in memory. Unpacking waits for the loads, so it is a separate step.
typedef struct {
  u32 words[RAW_WORDS];
  EditIndex edits[PER_LANE / 8];
} Raw;

FN EditIndex edit_index(const Row *row, u32 token) {
  return ((GLOBAL const EditIndex *)row->edits)[token / 32];
}

FN u32 first_token(u32 chunk) { return chunk * CHUNK + LANE * PER_LANE; }

// Tokens past the row's end read as 0, which passes the check; they are masked later.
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
  UNROLL for (u32 j = 0; j < PER_LANE; j += 8) {
    EditIndex index = {0, 0};
    if (row->flags & FLAG_EDITS && first + j < row->vocab) index = edit_index(row, first + j);
    raw.edits[j / 8] = index;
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

FN float float_of_logit(u32 bits) {
#if LOGIT_TYPE == FLOAT32
  return FLOAT_OF(bits);
#elif LOGIT_TYPE == BFLOAT16
  return FLOAT_OF(bits << 16);
#else
  return float_of_half(bits & 0xffff);
#endif
}

FN Values unpack(Raw raw) {
  Values values;
  EACH(j) values.at[j] = float_of_logit(raw.words[j / PER_WORD] >> j % PER_WORD * 16);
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
