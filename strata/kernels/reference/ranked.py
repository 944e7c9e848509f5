"""Picks that go by rank: greedy, and any with top-k."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.recipe import U64
from strata.kernels.reference.rows import Rows, locate, randoms, top_p_mass


@dataclass(frozen=True, slots=True)
class KeptSet:
    """Each row's first k tokens, best first. Those that a filter dropped weigh nothing."""

    ids: NDArray[np.int64]
    weights: U64

    def by_id(self, vocab: int) -> U64:
        weights = np.zeros((len(self.ids), vocab), np.uint64)
        np.put_along_axis(weights, self.ids, self.weights, axis=1)
        return weights


def best_tokens(rows: Rows) -> NDArray[np.int64]:
    chunk = recipe.id_of(rows.best) // recipe.CHUNK
    return recipe.id_of(rows.ranks(np.arange(len(chunk)), chunk).max(axis=1))


def kept_set(rows: Rows) -> KeptSet:
    ranks = first_ranks(rows, int(rows.records["top_k"][0]))
    top, scale = recipe.value_of(rows.best)[:, None], rows.records["scale"][:, None]
    weights = recipe.weight(recipe.value_of(ranks), top, scale)
    through = weights.cumsum(axis=1)
    kept = through - weights < top_p_mass(rows.records, through[:, -1])[:, None]
    kept &= ranks >= rows.min_p_floor()[:, None]
    return KeptSet(recipe.id_of(ranks), weights * kept)


def draw(rows: Rows, kept: KeptSet) -> NDArray[np.int64]:
    place = locate(kept.weights, randoms(rows.records)[0])
    return kept.ids[np.arange(len(place)), place]


def first_ranks(rows: Rows, k: int) -> U64:
    """The k highest ranks, in order. They all lie in the k chunks with the highest tops."""
    tops = _highest(rows.tops, k)
    count, chunks = tops.shape
    firsts = recipe.id_of(tops)
    values = rows.chunks(np.arange(count).repeat(chunks), firsts.ravel() // recipe.CHUNK)
    width, values = values.shape[1], values.reshape(count, -1)
    # Ranking is slow, and no token under the k-th top needs it. The margin takes in denormals.
    floor = recipe.value_of(tops[:, :1]) - recipe.TINY if k < rows.tops.shape[1] else -np.inf
    places = np.flatnonzero((values >= floor).any(axis=0))
    ranks = recipe.rank(values[:, places], firsts[:, places // width] + places % width)
    return np.sort(_highest(ranks, k), axis=1)[:, ::-1]


def _highest(ranks: U64, count: int) -> U64:
    """If any are left out, the lowest of the rest comes first."""
    return ranks if count >= ranks.shape[1] else np.partition(ranks, -count, axis=1)[:, -count:]
