"""The tokens whose logits a bias or a penalty changes."""

from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.window import Window
from strata.sampling import Sampling, check_token_ids

HARD_BAN = -100.0
SEEN, REPLIED = 1, 2
"""A token's history: `SEEN` if prompt or reply has it, plus `REPLIED` for each use in the reply."""
_MAX_COUNT = 1 << 22  # leaves room for the drafts, and for the token's place in its chunk


@dataclass(frozen=True, slots=True)
class Edits:
    """Three arrays of one length, in id order."""

    ids: NDArray[np.int64]
    biases: NDArray[np.float32]
    history: NDArray[np.uint32]


def has_penalties(sampling: Sampling) -> bool:
    repeats = sampling.repetition_penalty not in (None, 1.0)
    return bool(repeats or sampling.frequency_penalty or sampling.presence_penalty)


def edits_of(window: Window, vocab: int) -> Edits | None:
    """One table for all of a window's rows. The ban and the drafts, which differ by row, get a
    neutral entry: each row's record says what applies to it.
    """
    sampling, history, penalised = window.sampling, window.history, has_penalties(window.sampling)
    if not (penalised or sampling.logit_bias or window.ban is not None):
        return None
    parts = []
    if penalised and history is not None and len(history.ids):
        words = np.minimum(history.reply_counts, _MAX_COUNT) * REPLIED + SEEN
        parts.append(Edits(history.ids, np.zeros(len(words), np.float32), words.astype(np.uint32)))
    if sampling.logit_bias:
        parts.append(_biased(sampling, vocab))
    if penalised and window.drafts:
        parts.append(_neutral(sorted(set(window.drafts))))
    if window.ban is not None:
        parts.append(_neutral([window.ban]))
    return reduce(_merged, parts) if parts else None


def _neutral(ids: list[int]) -> Edits:
    return Edits(np.array(ids), np.zeros(len(ids), np.float32), np.zeros(len(ids), np.uint32))


@lru_cache(maxsize=256)
def _biased(sampling: Sampling, vocab: int) -> Edits:
    check_token_ids(sampling, vocab)
    ids, given = zip(*sorted((sampling.logit_bias or {}).items()), strict=True)
    biases = [-np.inf if bias <= HARD_BAN else recipe.constant(bias) for bias in given]
    return Edits(np.array(ids), np.array(biases, np.float32), np.zeros(len(ids), np.uint32))


def _merged(edits: Edits, more: Edits) -> Edits:
    """`more` is short, and has no history."""
    places = edits.ids.searchsorted(more.ids)
    is_new = edits.ids.take(places, mode="clip") != more.ids
    # Each of `more` moves up by the new ids before it.
    places += is_new.cumsum() - is_new
    if (added := places[is_new]).size:
        is_old = np.ones(len(edits.ids) + len(added), np.bool_)
        is_old[added] = False
        old = is_old.nonzero()[0]
        arrays = edits.ids, edits.biases, edits.history
        ids, biases, history = (_spread(array, old, len(is_old)) for array in arrays)
        ids[places] = more.ids
    else:
        ids, biases, history = edits.ids, edits.biases.copy(), edits.history
    biases[places] += more.biases
    return Edits(ids, biases, history)


def _spread(array: NDArray[Any], places: NDArray[np.intp], size: int) -> NDArray[Any]:
    spread = np.zeros(size, array.dtype)
    spread[places] = array
    return spread
