"""Picks with no top-k: draw a chunk, then a token in it. Nothing is sorted."""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.batch import Flag
from strata.kernels.recipe import U64
from strata.kernels.reference.rows import Rows, flagged, locate, randoms, top_p_mass

_TILE = 240  # chunks: their temporaries stay in the cache, and are too small for malloc to map


def draw(rows: Rows) -> NDArray[np.int64]:
    """Top-p works by rejection. A token is in the nucleus if the mass ranked ahead of it is short
    of p. If it is not, only the tokens ahead of it can be, so the next attempt draws from those.
    """
    floor = rows.min_p_floor()
    masses = chunk_masses(rows, floor)
    total = chunk_masses(rows, None) if flagged(rows.records, Flag.MIN_P).any() else masses
    wanted = top_p_mass(rows.records, total.sum(axis=1))
    tokens = np.empty(len(floor), np.int64)
    pending = np.arange(len(floor))
    for attempt in count():
        drawn = _draw_once(rows, masses, floor, attempt)
        tokens[pending] = recipe.id_of(drawn)
        rejected = flagged(rows.records, Flag.TOP_P)
        if rejected.any():
            masses = chunk_masses(rows, drawn + 1)
            rejected &= masses.sum(axis=1) >= wanted
        if not rejected.any():
            break
        rows, masses, floor = rows.only(rejected), masses[rejected], drawn[rejected] + 1
        pending, wanted = pending[rejected], wanted[rejected]
    return tokens


def _draw_once(rows: Rows, masses: U64, floor: U64, attempt: int) -> U64:
    """The rank of a token drawn from those at or above `floor`."""
    for_chunk, for_token = randoms(rows.records, attempt=attempt)
    row, chunk = np.arange(len(masses)), locate(masses, for_chunk)
    ranks = rows.ranks(row, chunk)
    shares = _shares(rows, row, chunk) * (ranks >= floor[:, None])
    return ranks[row, locate(shares.astype(np.uint64), for_token)]


def chunk_masses(rows: Rows, floor: U64 | None) -> U64:
    """`[rows, chunks]`: the mass of each chunk's tokens at or above `floor`."""
    if floor is not None and (floor == recipe.LOWEST_RANK).all():
        floor = None
    row, chunk = (rows.tops >= (recipe.LOWEST_RANK if floor is None else floor[:, None])).nonzero()
    sums = np.empty(len(row), np.uint64)
    for tile in (slice(first, first + _TILE) for first in range(0, len(row), _TILE)):
        shares = _shares(rows, row[tile], chunk[tile])
        if floor is not None:
            shares *= rows.ranks(row[tile], chunk[tile]) >= floor[row[tile], None]
        sums[tile] = shares.sum(axis=1, dtype=np.uint32)
    tops, best = recipe.value_of(rows.tops[row, chunk]), recipe.value_of(rows.best)[row]
    masses = np.zeros_like(rows.tops)
    masses[row, chunk] = recipe.mass(sums, tops, best, rows.records["scale"][row])
    return masses


def _shares(rows: Rows, row: NDArray[np.int64], chunk: NDArray[np.int64]) -> recipe.U32:
    tops, scale = recipe.value_of(rows.tops[row, chunk]), rows.records["scale"][row]
    return recipe.share(rows.chunks(row, chunk), tops[:, None], scale[:, None])
