"""What the engine asks of a model runner. A runner computes logits and holds no policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata.kernels.window import Array

Launch: TypeAlias = Callable[[Array, int | None], None]
"""Queues the kernels on logits and a stream handle. A captured graph may repeat it for ever."""
Blob: TypeAlias = NDArray[np.uint8]
"""A page or a snapshot in host memory. Only the runner knows what its bytes mean."""


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens that follow what a slot holds."""

    slot: int
    tokens: Sequence[int]
    rows: int
    """Logits are wanted for this many of the last tokens; 0 for a chunk of a prompt.

    Only the last `rows - 1` tokens are drafts: `commit` keeps all the others.
    """
    pages: tuple[int, ...] = ()
    """The block table: a page for each `page_tokens` of the slot's tokens, these included."""
    certain: bool = False
    """Whether all but the drafts are sure to be kept, so that a runner needs no way back."""
    awaits_pick: bool = False
    """Its first token only holds a place: see `Model.whole_passes`."""


class Pass(Protocol):
    """A forward pass that has begun. It ends with one call of `commit` or `discard`."""

    def finish(self, launch: Launch, *, capturable: bool = False) -> Array | None:
        """Queue the last stage and then `launch` on its logits, without waiting for either.

        The logits are `[rows, vocab]`: each feed's rows in order, then any padding up to
        `Model.max_rows`. They hold until the next `finish`. With no rows wanted there is no launch.

        A `capturable` launch may be recorded with the forward pass. Passes with an equal launch
        then rerun that record, and do not call it.
        """

    def commit(self, kept: Sequence[int]) -> None:
        """Keep this many of each feed's tokens: 0, or all but some of the drafts.

        The rest leaves no trace, even if it was NaN.
        """

    def discard(self) -> None:
        """Leave every slot as it was before this pass began."""


Begin: TypeAlias = Callable[[Sequence[Feed]], Pass]


class MtpHead(Protocol):
    """A model's multi-token-prediction head, which guesses the tokens after the next.

    At position p it reads token p and the model's hidden state at p - 1. It does so in each of the
    model's passes, and its state is part of the model's pages and snapshots. Where a slot was cut
    back, the last hidden state is unknown and zeros stand for it.
    """

    weight_bytes: int
    """What one draft reads, the output matrix included."""

    def propose(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[int]]:
        """For each feed of one token, up to so many of the likeliest tokens to follow it.

        No pass may be open, and the slots stay as they are. The pages have room for the drafts. A
        line ends before the first draft whose logits are not finite.
        """


class Model(Protocol):
    """Weights, a pool of pages, and `Config.slots` slots.

    K/V that attention may read for ever lies in the pages that each feed names. All other state
    lies in the slot. Methods are called from one thread, but those marked *background* also from
    others, beside a pass, for pages and slots that the pass does not write to.
    """

    runner: str
    hardware: str
    """These two are for people to read."""
    vocab: int
    """The width of a row of logits."""
    context: int
    """The most tokens that a slot can hold."""
    max_rows: int
    """The most rows, padding included, that a pass hands to the kernels."""
    max_chunk: int
    """The most tokens in a feed."""
    device: str
    """Where the logits lie, in PyTorch's spelling: `cpu`, `cuda:0`, `xpu:0`."""
    gpu: str | None
    """A GPU that computed logits which lie on the CPU, and that could take them back to sample."""
    stages: int
    """With more than one, a second pass may begin before the first is committed."""
    weight_bytes: int
    """The size of the weights, which stands for the cost of a window."""
    page_tokens: int
    pages: int
    """In the pool. If they hold state, there is one more than the context needs, to copy to."""
    page_bytes: int
    """0 if all state lies in the slots. They then hold at most the pool's tokens together."""
    rewinds: bool
    """Whether a slot's own state can be cut back. Recurrent state and sliding windows cannot."""

    @property
    def mtp(self) -> MtpHead | None:
        """If the model has a head, and `Config.uses_mtp`."""

    @property
    def arithmetic(self) -> str:
        """All but the weights that decides the values and the layout of pages and snapshots."""

    def begin(self, feeds: Sequence[Feed]) -> Pass:
        """Queue at least every stage but the last, for feeds of distinct slots.

        A second pass assumes that the first will be kept whole. Where a feed was not, keep none of
        that slot's next one, or discard the second pass before committing the first. After an
        `OutOfMemoryError` from here or from `finish`, the slots hold what they held before.
        """

    def whole_passes(self, results: Array) -> Begin | None:
        """A `begin` that queues all of the forward pass, so that `finish` adds only the launch.

        A second such pass may begin once the first is finished, and the first must then be
        committed. A feed of the second that `awaits_pick` takes its first token on the device, from
        the first pass's only row for that slot in `results`, the kernels' lines of results. None
        if the runner cannot do that, or cannot reach them.
        """

    def seek(self, slot: int, length: int) -> None:
        """Let a slot's next feed start here.

        A slot with no state of its own can go anywhere. Any other can go to 0, or back if it
        `rewinds`.
        """

    def wipe(self, slot: int) -> None:
        """Empty a slot, on every stage, so that no NaN it ever held can be read again."""

    def state_bytes(self, length: int) -> int:
        """The size of a slot's own state, so that a snapshot that is too large is never taken."""

    def snapshot(self, slot: int) -> Callable[[], Blob]:
        """Keep a slot's own state as it is now. The result fetches it, in the background."""

    def restorer(self, snapshot: Blob) -> Callable[[int, int], None]:
        """Background: bring a snapshot near. The result takes a slot and a length, and is quick.

        The length is the snapshot's, unless the state `rewinds`.
        """

    def copy_page(self, source: int, target: int) -> None: ...

    def fence(self) -> None:
        """Make background work that starts from now on follow all that is queued."""

    def read_pages(self, pages: Sequence[int]) -> list[Blob]:
        """Background."""

    def write_pages(self, pages: Sequence[int], blobs: Sequence[Blob]) -> None:
        """Background."""

    def is_finite(self, blob: Blob, *, page: bool) -> bool:
        """Background: whether a whole page, or a snapshot, is known to hold no NaN or infinity."""

    def close(self) -> None: ...


class Unpaged:
    """The part of `Model` about pages and overlap, for a runner with all state in its slots."""

    page_tokens = 16
    page_bytes = 0
    gpu: str | None = None
    mtp: MtpHead | None = None

    def __init__(self, slots: int, context: int, tokens: int) -> None:
        """The slots may hold so many `tokens` together."""
        self.context = context
        pages, rest = divmod(context, self.page_tokens)
        whole = pages + bool(rest)
        self.pages = (
            slots * whole if tokens >= slots * context else max(tokens // self.page_tokens, whole)
        )

    def copy_page(self, source: int, target: int) -> None:
        raise TypeError("this runner has no pages")

    def read_pages(self, pages: Sequence[int]) -> list[Blob]:
        raise TypeError("this runner has no pages")

    def write_pages(self, pages: Sequence[int], blobs: Sequence[Blob]) -> None:
        raise TypeError("this runner has no pages")

    def whole_passes(self, results: Array) -> Begin | None:
        """Its passes run one at a time."""
        return None

    def fence(self) -> None:
        """Its snapshots are whole when `snapshot` returns."""
