"""Philox4x32-10 (Salmon et al., 2011): the same random numbers from the same counter anywhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
FEW_ROWS = 8  # up to here Python's integers beat the overhead of NumPy's calls

U64 = NDArray[np.uint64]


def philox(counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """Four words from four and two, each 32 bits wide, held in ints or in uint64 arrays."""
    a, b, c, d = counter
    key_low, key_high = key
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b = (second >> 32) ^ b ^ key_low, second & _WORD
        c, d = (first >> 32) ^ d ^ key_high, first & _WORD
        key_low, key_high = (key_low + _KEY_STEPS[0]) & _WORD, (key_high + _KEY_STEPS[1]) & _WORD
    return a, b, c, d


def random_fractions(seeds: U64, positions: U64, draws: U64, attempt: int = 0) -> tuple[U64, U64]:
    """Two fractions of 2^64 for each row."""
    if 0 < len(seeds) <= FEW_ROWS:
        rows = zip(seeds.tolist(), positions.tolist(), draws.tolist(), strict=True)
        first, second = np.array([_fractions(*row, attempt) for row in rows], np.uint64).T
        return first, second
    return _fractions(seeds, positions, draws, attempt)


def _fractions(seed: Any, position: Any, draw: Any, attempt: int) -> tuple[Any, Any]:
    counter = (position & _WORD, position >> 32, draw, attempt)
    a, b, c, d = philox(counter, (seed & _WORD, seed >> 32))
    return a << 32 | b, c << 32 | d
