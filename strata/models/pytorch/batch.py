"""The layout of a pass: every feed's tokens in one flat run, and where each token belongs."""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from strata.models.protocol import Feed

LONGEST_WINDOW = 16  # a feed of more tokens is run as a chunk
FINAL_STATES = "final states"  # in `Batch.shared`: every token's, after the model's last norm


class Mark(NamedTuple):
    """How far a slot has come. See `state.recurrent` for versions and pending drafts."""

    length: int = 0
    version: int = 0  # of the recurrent state; 0 is the empty one, which is never written
    pending: int = 0  # drafts that were kept after that version was stored


class Span(NamedTuple):
    """A feed, the state that it follows, and the version that it stores."""

    feed: Feed
    after: Mark
    target: int

    @property
    def drafts(self) -> int:
        return max(self.feed.rows - 1, 0)

    def keeping(self, kept: int) -> Mark:
        if not kept:
            return self.after
        rejected = len(self.feed.tokens) - kept
        return Mark(self.after.length + kept, self.target, self.drafts - rejected)


class Columns(NamedTuple):
    """int32 `[tokens]` each, on the device. Padding is 0 in all of them."""

    token: Tensor
    position: Tensor
    rank: Tensor  # tokens before this one in its feed
    left: Tensor  # tokens from this one to the end of its feed
    slot: Tensor
    drafts: Tensor
    source: Tensor
    pending: Tensor
    target: Tensor
    picked: Tensor  # for each row of logits, its token


class Segment(NamedTuple):
    """Consecutive tokens that are all of windows or all of chunks: those want other tiles."""

    first: int
    tokens: int
    is_chunk: bool


@dataclass(frozen=True)
class Batch:
    spans: Sequence[Span]
    """For operators that run from the host. Those that may be captured read only the others."""
    columns: Columns
    segments: Sequence[Segment]
    received: Tensor | None
    """The output of the stage before."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """What the layers of a pass work out once, such as masks."""

    def split(self, rows: Tensor) -> Iterator[tuple[Span, Tensor]]:
        counts = [len(span.feed.tokens) for span in self.spans]
        return zip(self.spans, rows.split_with_sizes(counts), strict=True)


def segments_of(spans: Sequence[Span], graph_size: int | None) -> list[Segment]:
    """A pass that fits a graph is one segment, whatever its feeds."""
    if graph_size:
        return [Segment(0, graph_size, is_chunk=False)]
    segments, first, counts = [], 0, (len(span.feed.tokens) for span in spans)
    for is_chunk, run in groupby(counts, lambda count: count > LONGEST_WINDOW):
        segments.append(Segment(first, tokens := sum(run), is_chunk))
        first += tokens
    return segments


def tabulate(spans: Sequence[Span], size: int) -> Tensor:
    """The columns as one host table, so that a single copy takes them to a device."""
    # Triton compiles anew for each alignment, so every column starts at a multiple of 16 bytes.
    table = np.zeros((len(Columns._fields), -(-size // 4) * 4), np.int32)
    tokens, picked, counts = array("i"), array("i"), []
    by_feed: list[int] = []
    for span in spans:
        feed, after, first = span.feed, span.after, len(tokens)
        tokens.extend(feed.tokens)
        picked.extend(range(len(tokens) - feed.rows, len(tokens)))
        counts.append(len(tokens) - first)
        # Position, rank and left, as they would be for a token at the start of the table.
        by_feed += after.length - first, -first, len(tokens)
        by_feed += feed.slot, span.drafts, after.version, after.pending, span.target
    filled, steps = table[:, : len(tokens)], np.arange(len(tokens), dtype=np.int32)
    filled[0] = tokens
    filled[1:-1] = np.array(by_feed, np.int32).reshape(-1, len(table) - 2).T.repeat(counts, 1)
    filled[1:3] += steps
    filled[3] -= steps
    table[-1, : len(picked)] = picked
    return torch.from_numpy(table)
