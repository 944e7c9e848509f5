"""The arithmetic that every backend repeats bit for bit; see docs/internals/sampler.md.

Floats meet only in single, exactly rounded float32 steps. source/recipe.h is the device's side,
and gets its constants from here.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.philox import FEW_ROWS
from strata.sampling import FLOAT32_MAX, SortedBias

F32 = NDArray[np.float32]
U32 = NDArray[np.uint32]
U64 = NDArray[np.uint64]

CHUNK = 256
MAX_VOCAB = 1 << 24  # so that a row's total mass fits 63 bits
SHARE_BITS = 23
"""A chunk's best token has a share of 2^23."""
WEIGHT_BITS = 38
"""A row's best token weighs 2^38."""

LOG2_E = 1.4426950408889634
TINY = 2.0**-60
"""Smaller results become 0: far enough from the denormals that flushing them changes nothing."""
HUGE = FLOAT32_MAX
MAX_CONSTANT = 2.0**60
"""Adding a bias or a penalty this large overflows no float."""
HARD_BAN = -100.0
MAX_REPETITION = 2.0**30
"""A denormal times this stays far below `TINY`."""
MAX_COUNT = 1 << 22
"""The most uses of a token that the frequency penalty counts, so that a float holds them."""
LOWEST_EXPONENT = -64.0
ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float to an integer, which is left in the sum's low bits."""
POWER_TERMS = tuple(
    map(float.fromhex, ("0x1.62e12cp-1", "0x1.ec0378p-3", "0x1.c9fc46p-5", "0x1.3a02dp-7"))
)
"""2^f on [-0.5, 0.5] is 1 + f(a + f(b + f(c + fd))), within 3e-6 of its value."""

SIGN_BIT = 0x80000000
EXPONENT_BITS = 0x7F800000
ONE_BITS = 0x3F800000
MANTISSA_WIDTH = 23
LAST_ID = 0xFFFFFFFF
LOWEST_RANK = 0x00800000 << 32
"""Of the lowest finite value. Tokens that were masked or banned rank below it."""


def constant(value: float) -> float:
    """A setting, within the range in which the steps below cannot differ between devices."""
    return 0.0 if abs(value) < TINY else min(max(value, -MAX_CONSTANT), MAX_CONSTANT)


def biases(bias: SortedBias) -> F32:
    """A `logit_bias` as such constants, with -inf for a hard ban."""
    given = np.frombuffer(bias.values)
    limited = np.where(np.abs(given) < TINY, 0, np.minimum(given, MAX_CONSTANT))
    return np.where(given <= HARD_BAN, -np.inf, limited).astype(np.float32)


def settle(values: F32) -> F32:
    """Flush what is tiny and saturate what overflowed."""
    return np.where(np.abs(values) < TINY, 0, np.minimum(np.maximum(values, -HUGE), HUGE))


def rank(values: F32, ids: NDArray[np.integer[Any]]) -> U64:
    """One integer that orders tokens: by value, then the lower id first. Denormals count as 0."""
    bits = values.view(np.uint32)
    bits = bits * (bits & EXPONENT_BITS != 0)
    keys = bits ^ ((bits.view(np.int32) >> 31).view(np.uint32) | SIGN_BIT)
    ranks: U64 = keys.astype(np.uint64) << 32 | (LAST_ID - ids).astype(np.uint64)
    return ranks


def value_of(ranks: U64) -> F32:
    keys = (ranks >> 32).astype(np.uint32)
    return np.where(keys >= SIGN_BIT, keys ^ SIGN_BIT, ~keys).view(np.float32)


def id_of(ranks: U64) -> NDArray[np.int64]:
    return (~ranks & LAST_ID).astype(np.int64)


def odds(values: F32, top: F32, scale: F32) -> F32:
    """2^((value - top) * scale), from 2^-64 to 1."""
    exponent = np.maximum((values - top) * scale, LOWEST_EXPONENT)
    rounded = exponent + ROUNDER
    fraction = exponent - (rounded - ROUNDER)
    power = fraction * POWER_TERMS[-1]
    for term in POWER_TERMS[-2::-1]:
        power += term
        power *= fraction
    power += 1
    bits: U32 = power.view(np.uint32) + (rounded.view(np.uint32) << MANTISSA_WIDTH)
    return bits.view(np.float32)


def share(values: F32, chunk_top: F32, scale: F32) -> U32:
    """The odds against the chunk's best token, rounded to a multiple of 2^-23."""
    return (odds(values, chunk_top, scale) + np.float32(1)).view(np.uint32) - np.uint32(ONE_BITS)


def mass(shares: U64, chunk_top: F32, top: F32, scale: F32) -> U64:
    """A sum of one chunk's shares, on the row's scale."""
    bits = odds(chunk_top, top, scale).view(np.uint32)
    mantissa = bits & ((1 << MANTISSA_WIDTH) - 1) | 1 << MANTISSA_WIDTH
    halvings = (ONE_BITS >> MANTISSA_WIDTH) - (bits >> MANTISSA_WIDTH)
    shift = np.minimum(halvings + (SHARE_BITS + MANTISSA_WIDTH - WEIGHT_BITS), 63)
    result: U64 = shares * mantissa >> shift
    return result


def weight(values: F32, top: F32, scale: F32) -> U64:
    """A token's own mass."""
    return mass(np.array(1 << SHARE_BITS, np.uint64), values, top, scale)


def multiply_high(a: U64, b: U64) -> U64:
    """The upper half of the 128-bit product: `b` times the fraction `a / 2^64`."""
    if a.ndim == b.ndim == 1 and len(a) == len(b) <= FEW_ROWS:
        return np.array([x * y >> 64 for x, y in zip(a.tolist(), b.tolist(), strict=True)], a.dtype)
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    other_middle = a_low * b_high + (middle & 0xFFFFFFFF)
    high: U64 = a_high * b_high + (middle >> 32) + (other_middle >> 32)
    return high
