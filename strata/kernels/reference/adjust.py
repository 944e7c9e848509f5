"""From raw logits to the values that are ranked: check, mask, biases and penalties."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.batch import Flag, Records
from strata.kernels.edits import SEEN, Edits
from strata.kernels.recipe import F32, HUGE, settle
from strata.kernels.reference.rows import flagged, padded_width

_PLUS_INFINITY, _MINUS_INFINITY = 0x7F800000, 0xFF800000
_NO_EDITS = Edits(np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, np.uint32))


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


def apply_edits(values: F32, record: Any, edits: Edits | None) -> None:
    drafts = record["drafts"][: record["index"] if record["flags"] & Flag.PENALTIES else 0]
    bans = [record["ban"]] if record["flags"] & Flag.BAN else []
    edits = _including(edits or _NO_EDITS, [*drafts, *bans])
    history = edits.history.copy()
    for place in edits.ids.searchsorted(drafts):
        history[place] = (history[place] | SEEN) + 1

    raw = values[edits.ids]
    value = settle(settle(raw) + edits.biases)
    value = np.where(edits.ids == record["ban"], settle(value + record["ban_bias"]), value)
    value = _penalised(value, history, record)
    values[edits.ids] = np.where(np.isinf(raw) | np.isinf(edits.biases), -np.inf, value)


def _penalised(value: F32, history: NDArray[np.uint32], record: Any) -> F32:
    factor = np.where(value < 0, record["repetition"], record["repetition_inverse"])
    value = np.where(history != 0, settle(value * factor), value)
    count = (history & (SEEN - 1)).astype(np.float32)
    penalty = settle(settle(count * record["frequency"]) + record["presence"])
    return np.where(count > 0, settle(value - penalty), value)


def _including(edits: Edits, tokens: list[int]) -> Edits:
    """With a neutral entry for each of `tokens` that has none."""
    if not (missing := sorted({token for token in tokens if token not in edits.ids})):
        return edits
    places = edits.ids.searchsorted(missing)
    return Edits(
        np.insert(edits.ids, places, missing),
        np.insert(edits.biases, places, 0),
        np.insert(edits.history, places, 0),
    )
