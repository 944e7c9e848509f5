"""From raw logits to the values that are ranked: check, mask, biases and penalties."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.batch import Flag, Records
from strata.kernels.history import History, tokens_of
from strata.kernels.recipe import F32, HUGE, settle
from strata.kernels.reference.rows import flagged
from strata.sampling import SortedBias

_PLUS_INFINITY, _MINUS_INFINITY = 0x7F800000, 0xFF800000


def checked(raw: F32, records: Records, guard: bool) -> tuple[F32, NDArray[np.bool_]]:
    """Values that hold no NaN and no +inf, which may be `raw`, and which rows are flagged."""
    # As integers, +inf and positive NaN are the largest signed values, the negative ones unsigned.
    lowest_bad = flagged(records, Flag.ALLOW_MINUS_INFINITY) + np.uint32(_MINUS_INFINITY)
    nonfinite = raw.view(np.int32).max(axis=1) >= _PLUS_INFINITY
    nonfinite |= raw.view(np.uint32).max(axis=1) >= lowest_bad
    return np.where(raw < HUGE, raw, HUGE) if nonfinite.any() else raw, nonfinite & guard


def apply_mask(values: F32, mask: NDArray[Any]) -> None:
    bits = np.unpackbits(mask.view(np.uint8), count=len(values), bitorder="little")
    values[bits == 0] = -np.inf


@dataclass(frozen=True, slots=True)
class Edits:
    """The tokens of a row that a bias or a penalty may change, in id order."""

    ids: NDArray[np.intp]
    biases: F32
    seen: NDArray[np.bool_]
    counts: NDArray[np.int64]
    """Of uses in the reply and in the drafts before the row."""


def edits_of(
    record: Any, history: History | None, bias: SortedBias | None, drafts: list[int], vocab: int
) -> Edits:
    """Worked out afresh each time, so that it checks the tables that a device keeps up."""
    prompt, reply = tokens_of(history or History())
    replied, uses = np.unique(reply, return_counts=True)
    drafts = drafts if record["flags"] & Flag.PENALISED else []
    seen, is_biased = np.zeros((2, vocab), np.bool_)
    seen[prompt] = seen[replied] = seen[drafts] = True
    is_biased[np.frombuffer(bias.ids if bias else b"", np.uint32)] = True
    edited = seen | is_biased
    if record["flags"] & Flag.BANNED:
        edited[record["ban"]] = True

    ids = edited.nonzero()[0]
    edits = Edits(ids, np.zeros(len(ids), np.float32), seen[ids], np.zeros(len(ids), np.int64))
    edits.counts[ids.searchsorted(replied)] = np.minimum(uses, recipe.MAX_COUNT)
    for place in ids.searchsorted(drafts):
        edits.counts[place] += 1
    if bias:
        edits.biases[is_biased[ids]] = recipe.biases(bias)
    return edits


def apply_edits(values: F32, record: Any, edits: Edits) -> None:
    raw, ban = values[edits.ids], (edits.ids == record["ban"]) * record["ban_bias"]
    biased = raw + edits.biases + ban
    result = np.where(biased < -HUGE, biased, settle(_penalised(biased, edits, record)))
    values[edits.ids] = np.where((edits.biases == 0) & (ban == 0) & ~edits.seen, raw, result)


def _penalised(value: F32, edits: Edits, record: Any) -> F32:
    factor = np.where(value < 0, record["repetition"], record["repetition_inverse"])
    value = np.where(edits.seen, value * factor, value)
    count = edits.counts.astype(np.float32)
    return np.where(count > 0, value - (count * record["frequency"] + record["presence"]), value)
