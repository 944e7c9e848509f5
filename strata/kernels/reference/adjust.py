"""From raw logits to the values that are ranked: check, mask, biases and penalties."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.batch import Flag, Records
from strata.kernels.edits import REPLIED, SEEN, Edits
from strata.kernels.recipe import F32, HUGE, settle
from strata.kernels.reference.rows import flagged, padded_width

_PLUS_INFINITY, _MINUS_INFINITY = 0x7F800000, 0xFF800000


def checked(raw: F32, records: Records, guard: bool) -> tuple[F32, NDArray[np.bool_]]:
    """A padded copy that holds no NaN and no +inf, and which rows are flagged."""
    # As integers, +inf and positive NaN are the largest signed values, the negative ones unsigned.
    lowest_bad = flagged(records, Flag.ALLOW_MINUS_INFINITY) + np.uint32(_MINUS_INFINITY)
    nonfinite = raw.view(np.int32).max(axis=1) >= _PLUS_INFINITY
    nonfinite |= raw.view(np.uint32).max(axis=1) >= lowest_bad
    rows, vocab = raw.shape
    values = np.empty((rows, padded_width(vocab)), np.float32)
    values[:, :vocab] = np.where(raw < HUGE, raw, HUGE) if nonfinite.any() else raw
    values[:, vocab:] = -np.inf
    return values, nonfinite & guard


def apply_mask(values: F32, mask: NDArray[Any]) -> None:
    bits = np.unpackbits(mask.view(np.uint8), count=len(values), bitorder="little")
    values[bits == 0] = -np.inf


def apply_edits(values: F32, record: Any, edits: Edits) -> None:
    history = edits.history.copy()
    for place in edits.ids.searchsorted(record["drafts"][: record["earlier_drafts"]]):
        history[place] = (history[place] | SEEN) + REPLIED

    raw, bias = values[edits.ids], (edits.ids == record["ban"]) * record["ban_bias"]
    biased = raw + edits.biases + bias
    result = np.where(biased < -HUGE, biased, settle(_penalised(biased, history, record)))
    values[edits.ids] = np.where((edits.biases == 0) & (bias == 0) & (history == 0), raw, result)


def _penalised(value: F32, history: NDArray[np.uint32], record: Any) -> F32:
    factor = np.where(value < 0, record["repetition"], record["repetition_inverse"])
    value = np.where(history != 0, value * factor, value)
    count = (history // REPLIED).astype(np.float32)
    return np.where(count > 0, value - (count * record["frequency"] + record["presence"]), value)
