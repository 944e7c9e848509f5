// The arithmetic of recipe.py and philox.py, step for step. Constants come from there.

#define MINUS_INFINITY_BITS (SIGN_BIT | EXPONENT_BITS)
#define MINUS_INFINITY FLOAT_OF(MINUS_INFINITY_BITS)
#define FLAGGED_KEY 0xffffffffu  // above every value's key

FN float settle(float value) {
  return fabs(value) < TINY ? 0.0f : fmin(fmax(value, -HUGE_FLOAT), HUGE_FLOAT);
}

// An integer in the order of the values. -0.0 and denormals count as 0.
FN u32 key_of(float value) {
  u32 bits = BITS_OF(value) & EXPONENT_BITS ? BITS_OF(value) : 0;
  return bits ^ ((u32)((i32)bits >> 31) | SIGN_BIT);
}

FN float value_of_key(u32 key) { return FLOAT_OF(key >= SIGN_BIT ? key ^ SIGN_BIT : ~key); }

// One integer that orders tokens: by value, then the lower id first.
FN u64 rank_of(u32 key, u32 id) { return (u64)key << 32 | (u32)~id; }
FN float value_of(u64 rank) { return value_of_key((u32)(rank >> 32)); }
FN u32 id_of(u64 rank) { return ~(u32)rank; }

// The least float whose key reaches `key`, whether or not the device flushes denormals.
FN float threshold_of(u32 key) {
  u32 least_normal = SIGN_BIT + (1u << MANTISSA_WIDTH), lowest_zero = 0u - least_normal;
  if (key > SIGN_BIT) return value_of_key(larger(key, least_normal));
  return value_of_key(smaller(key, lowest_zero));
}

// A lowest rank, in a form that a token is held against without working out its own rank.
typedef struct {
  u32 id;
  float up_to_id, after_id;
} Floor;

FN Floor floor_at(u64 rank) {
  u32 key = (u32)(rank >> 32);
  Floor floor = {id_of(rank), threshold_of(key), threshold_of(key + 1)};
  return floor;
}

FN float least_value(Floor floor, u32 id) {
  return id <= floor.id ? floor.up_to_id : floor.after_id;
}

// 2^((value - top) * scale), from 2^-64 to 1.
FN float odds(float value, float top, float scale) {
  float exponent = fmax((value - top) * scale, LOWEST_EXPONENT);
  float rounded = exponent + ROUNDER;
  float f = exponent - (rounded - ROUNDER);
  float power = (((f * POWER_4 + POWER_3) * f + POWER_2) * f + POWER_1) * f + 1.0f;
  return FLOAT_OF(BITS_OF(power) + (BITS_OF(rounded) << MANTISSA_WIDTH));
}

// The odds against the chunk's best token, rounded to a multiple of 2^-23.
FN u32 share_of(float value, float chunk_top, float scale) {
  return BITS_OF(odds(value, chunk_top, scale) + 1.0f) - ONE_BITS;
}

// A sum of one chunk's shares, on the row's scale.
FN u64 mass_of(u32 shares, float chunk_top, float top, float scale) {
  u32 bits = BITS_OF(odds(chunk_top, top, scale));
  u32 mantissa = (bits & ((1u << MANTISSA_WIDTH) - 1)) | 1u << MANTISSA_WIDTH;
  u32 halvings = (ONE_BITS >> MANTISSA_WIDTH) - (bits >> MANTISSA_WIDTH);
  u32 shift = halvings + SHARE_BITS + MANTISSA_WIDTH - WEIGHT_BITS;
  return (u64)shares * mantissa >> smaller(shift, 63);
}

// Two fractions of 2^64, from Philox4x32-10.
FN Pair random_fractions(u64 seed, u64 position, u32 draw, u32 attempt) {
  u32 a = (u32)position, b = (u32)(position >> 32), c = draw, d = attempt;
  u32 key_low = (u32)seed, key_high = (u32)(seed >> 32);
  UNROLL for (u32 step = 0; step < 10; step++) {
    u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
    a = (u32)(second >> 32) ^ b ^ key_low;
    b = (u32)second;
    c = (u32)(first >> 32) ^ d ^ key_high;
    d = (u32)first;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  Pair fractions = {(u64)a << 32 | b, (u64)c << 32 | d};
  return fractions;
}
