"""Adjusted logits, cut into chunks, with what every kind of pick needs to know about them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.batch import Flag, Records
from strata.kernels.philox import random_fractions
from strata.kernels.recipe import F32, U64
from strata.kernels.window import Draw


@dataclass(frozen=True, slots=True)
class Rows:
    values: F32
    """`[rows, vocab]`. They may be the caller's own, since a copy costs as much as the rest."""
    tops: U64
    """`[rows, chunks]`: each chunk's largest value, ranked as if it were the chunk's first."""
    best: U64
    """`[rows]`: the largest of `tops`."""
    records: Records
    numbers: NDArray[np.int64]
    """Each row's place in the batch."""

    @classmethod
    def of(cls, values: F32, records: Records, numbers: NDArray[np.int64]) -> Self:
        firsts = np.arange(0, values.shape[1], recipe.CHUNK)
        tops = recipe.rank(np.maximum.reduceat(values, firsts, axis=1), firsts)
        return cls(values, tops, tops.max(axis=1), records, numbers)

    def only(self, chosen: NDArray[np.bool_]) -> Self:
        if chosen.all():
            return self
        parts = (self.values, self.tops, self.best, self.records, self.numbers)
        return type(self)(*(part[chosen] for part in parts))  # type: ignore[arg-type]

    def chunks(self, row: NDArray[np.int64], chunk: NDArray[np.int64]) -> F32:
        """The values in these chunks, each of its own row, padded with -inf."""
        whole, rest = divmod(self.values.shape[1], recipe.CHUNK)
        if not whole:
            return self.values[row]
        in_whole = in_chunks(self.values[:, : whole * recipe.CHUNK])
        values: F32 = in_whole[row, np.minimum(chunk, whole - 1)]
        if rest and (is_last := chunk == whole).any():
            values[is_last, :rest] = self.values[row[is_last], -rest:]
            values[is_last, rest:] = -np.inf
        return values

    def ranks(self, row: NDArray[np.int64], chunk: NDArray[np.int64]) -> U64:
        values = self.chunks(row, chunk)
        return recipe.rank(values, chunk[:, None] * recipe.CHUNK + np.arange(values.shape[1]))

    def min_p_floor(self) -> U64:
        """The lowest rank that min-p keeps."""
        if not (wanted := flagged(self.records, Flag.MIN_P)).any():
            return np.full_like(self.best, recipe.LOWEST_RANK)
        lowest = recipe.value_of(self.best) + self.records["min_p_margin"]
        floor = recipe.rank(lowest, np.array(recipe.LAST_ID))
        return np.maximum(floor * wanted, recipe.LOWEST_RANK)


def padded_width(vocab: int) -> int:
    return vocab if vocab < recipe.CHUNK else -(-vocab // recipe.CHUNK) * recipe.CHUNK


def in_chunks(padded: NDArray[np.generic]) -> NDArray:  # type: ignore[type-arg]
    return padded.reshape(len(padded), -1, min(padded.shape[1], recipe.CHUNK))


def flagged(records: Records, flags: int) -> NDArray[np.bool_]:
    result: NDArray[np.bool_] = records["flags"] & int(flags) != 0
    return result


def randoms(records: Records, draw: Draw | None = None, attempt: int = 0) -> tuple[U64, U64]:
    draws = records["draw"] if draw is None else np.full(len(records), draw)
    return random_fractions(records["seed"], records["position"], draws.astype(np.uint64), attempt)


def top_p_mass(records: Records, total: U64) -> U64:
    """The mass that the kept run has to reach."""
    wanted = np.maximum(recipe.multiply_high(records["top_p"], total), 1)
    return np.where(flagged(records, Flag.TOP_P), wanted, total)


def locate(amounts: U64, fractions: U64) -> NDArray[np.int64]:
    """In each row, the entry at which the running sum passes that fraction of the whole."""
    sums = amounts.cumsum(axis=1, dtype=np.uint64)
    target = recipe.multiply_high(fractions, sums[:, -1])
    return (sums > target[:, None]).argmax(axis=1)  # type: ignore[no-any-return]
