"""The tokens whose logits a bias or a penalty changes."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.history import History
from strata.sampling import Sampling, check_token_ids

HARD_BAN = -100.0
SEEN = 1 << 31
"""Set in a history word if the token is in prompt or reply. The other bits count the reply."""


@dataclass(frozen=True, slots=True)
class Edits:
    """Three arrays of one length, in id order."""

    ids: NDArray[np.int64]
    biases: NDArray[np.float32]
    history: NDArray[np.uint32]


def has_penalties(sampling: Sampling) -> bool:
    repeats = sampling.repetition_penalty not in (None, 1.0)
    return bool(repeats or sampling.frequency_penalty or sampling.presence_penalty)


def edits_of(sampling: Sampling, history: History | None, vocab: int) -> Edits | None:
    biased = _biased(sampling, vocab) if sampling.logit_bias else None
    if history is None or not len(history.ids) or not has_penalties(sampling):
        return biased
    words = (history.reply_counts | SEEN).astype(np.uint32)
    seen = Edits(history.ids, np.zeros(len(words), np.float32), words)
    return seen if biased is None else _merged(seen, biased)


@lru_cache(maxsize=256)
def _biased(sampling: Sampling, vocab: int) -> Edits:
    check_token_ids(sampling, vocab)
    ids, biases = map(np.array, zip(*sorted((sampling.logit_bias or {}).items()), strict=True))
    biases = np.where(biases <= HARD_BAN, -np.inf, recipe.settle(biases.astype(np.float32)))
    return Edits(ids, biases, np.zeros(len(ids), np.uint32))


def _merged(seen: Edits, biased: Edits) -> Edits:
    places = seen.ids.searchsorted(biased.ids)
    is_new = seen.ids.take(places, mode="clip") != biased.ids
    ids = np.insert(seen.ids, places[is_new], biased.ids[is_new])
    biases = np.zeros(len(ids), np.float32)
    biases[ids.searchsorted(biased.ids)] = biased.biases
    return Edits(ids, biases, np.insert(seen.history, places[is_new], 0))
