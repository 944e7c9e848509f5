"""Packs windows that share their settings from copies of one, which is the commonest call.

A call takes a few microseconds on a GPU, so Python's share decides its wall time. Hence this
works on bytes, and keeps out of NumPy.
"""

import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache

from strata.kernels.batch import MAX_DRAFTS, OFFSETS, RECORD_BYTES, Batch, pack, repeat
from strata.kernels.window import Window
from strata.sampling import Sampling, fresh_seed

_DRAFTS = [struct.Struct(f"<{count}i") for count in range(MAX_DRAFTS + 1)]


def alike_rows(sampling: Sampling, starts: list[int], vocab: int, one: Window | None) -> Batch:
    """Windows of one row. `one` has the history or the ban that they share, if they have any."""
    batch = repeat(pack([one], vocab) if one else _plain(sampling, vocab), len(starts))
    if sampling.temperature != 0:
        _place(batch, sampling, starts, range(len(starts)))
    return batch


def alike_windows(
    sampling: Sampling, starts: list[int], drafts: Sequence[list[int]], vocab: int
) -> Batch:
    """Windows with no edits: no bias, penalty or ban."""
    frames = {count: _frame(sampling, vocab, count) for count in set(map(len, drafts))}
    windows = [_DRAFTS[len(each)].pack(*each).join(frames[len(each)]) for each in drafts]
    batch = Batch(bytearray().join(windows))
    if sampling.temperature != 0:
        sizes = [len(each) + 1 for each in drafts]
        spans = zip(starts, sizes, strict=True)
        positions = [position for start, size in spans for position in range(start, start + size)]
        _place(batch, sampling, positions, (n for n, size in enumerate(sizes) for _ in range(size)))
    return batch


def _place(batch: Batch, sampling: Sampling, positions: list[int], windows: Iterable[int]) -> None:
    """Choose the random numbers. With no seed, each window gets one of its own."""
    batch.column("position")[:] = array("Q", positions)
    if sampling.seed is None:
        seed = fresh_seed()
        batch.column("seed")[:] = array("Q", [seed ^ window for window in windows])


@lru_cache(maxsize=64)
def _plain(sampling: Sampling, vocab: int) -> Batch:
    return pack([Window(sampling=sampling, position=0)], vocab)


@lru_cache(maxsize=64)
def _frame(sampling: Sampling, vocab: int, count: int) -> list[bytes]:
    """A window's records, with a cut wherever its `count` drafts go."""
    data = bytes(pack([Window(sampling=sampling, position=0, drafts=[0] * count)], vocab).data)
    cuts = range(OFFSETS["drafts"], len(data), RECORD_BYTES)
    starts = [0, *(cut + _DRAFTS[count].size for cut in cuts)]
    return [data[start:end] for start, end in zip(starts, [*cuts, None], strict=True)]
