"""The fast path: one forward pass over every slot's tokens, through one or more stages.

A pass writes only past what its slots have committed, and reads nothing past its own end. So
commit, discard, seek and wipe touch no device: they move a slot's `Mark`.
"""

import gc
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, takewhile

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from strata.config import MAX_WINDOW_ROWS
from strata.errors import InputError
from strata.kernels.picker import Result
from strata.kernels.window import Array
from strata.models.checks import check_feed, check_kept, check_seek
from strata.models.protocol import Begin, Blob, Feed, Launch, MtpHead
from strata.models.pytorch.batch import Mark, Span, tabulate
from strata.models.pytorch.memory import is_finite, room_for
from strata.models.pytorch.mtp import NO_DRAFT, Mtp
from strata.models.pytorch.platform import Handoff, describe, hardware, laid_out
from strata.models.pytorch.stage import Stage, Work

# Raise it with any change to an operator's rounding, or to the layout of pages or snapshots.
_ARITHMETIC_VERSION = 5
_TRAILER = struct.Struct("<qq")  # of a snapshot: its length, and its pending drafts


class Runner:
    """The `Model` protocol on PyTorch: it owns the stages, and knows how far each slot has come."""

    def __init__(
        self, stages: list[Stage], *, vocab: int, weight_bytes: int, captured_tokens: int
    ) -> None:
        """It runs once it has been given pages by `allocate`."""
        site = stages[-1].site
        self.runner = f"PyTorch, {str(site.dtype).removeprefix('torch.')}"
        self.hardware = hardware(stage.site.device for stage in stages)
        self.vocab = vocab
        self.weight_bytes = weight_bytes
        self.context = site.context
        self.max_rows = site.slots * MAX_WINDOW_ROWS
        self.max_chunk = site.layout.max_chunk
        self.device = str(site.device)
        self.gpu: str | None = None
        self.stages = len(stages)
        self.parts = stages
        self.marks = [Mark()] * site.slots
        self.open: list[_Pass] = []
        self._captured_tokens = captured_tokens
        self._versions = (site.versions - 1) // site.slots
        self.page_tokens, self.pages = site.layout.page_tokens, 0
        self._measure_state()
        self.rewinds = not (self._rings or self._fixed_bytes)
        self.mtp: MtpHead | None = None

    def _measure_state(self) -> None:
        stores = [store for stage in self.parts for store in stage.stores]
        self.page_bytes = self.page_tokens * sum(s.token_bytes for s in stores if not s.ring)
        self._rings = [(store.held, store.token_bytes) for store in stores if store.ring]
        fullest = Mark(pending=MAX_WINDOW_ROWS - 1)
        self._fixed_bytes = _nbytes([p for stage in self.parts for p in stage.state(0, fullest)])

    def attach(self, mtp: Mtp | None) -> None:
        """Give the last stage an MTP head, or take it away. All state and its graphs are lost."""
        last = self.parts[-1]
        last.stream.close()
        if mtp:
            with room_for("the KV cache"):
                mtp.store.allocate(self.pages)
        last.mtp, self.mtp = mtp, _Drafter(self, mtp.weight_bytes) if mtp else None
        self.marks = [Mark()] * len(self.marks)
        self._measure_state()

    @property
    def arithmetic(self) -> str:
        stages = [
            (describe(stage.site.device), stage.site.dtype, len(stage.layers), stage.fused)
            for stage in self.parts
        ]
        rings = [store.ring for stage in self.parts for store in stage.stores]
        choices = [sorted(stage.site.choices) for stage in self.parts]
        head = " mtp" if self.mtp else ""
        return f"{_ARITHMETIC_VERSION} {stages} {choices} {rings} {self.page_bytes}{head}"

    def allocate(self, tokens: int) -> None:
        """Make the pool hold so many tokens. All state and all graphs are lost."""
        self.context = min(self.parts[0].site.context, tokens)
        self.pages = -(-tokens // self.page_tokens) + 1
        for stage in self.parts:
            stage.stream.close()
            with room_for("the KV cache"):
                for store in stage.stores:
                    store.allocate(self.pages)

    def begin(self, feeds: Sequence[Feed]) -> "_Pass":
        work = self._plan(feeds)
        handoff = None
        with room_for("a forward pass"), torch.inference_mode():
            for stage, onward in pairwise(self.parts):
                handoff = stage.advance(work, handoff, onward.site.device)
        self.open.append(_Pass(self, work, handoff))
        return self.open[-1]

    def whole_passes(self, results: Array) -> Begin | None:
        """They need no more versions or ring than one pass does. The queue runs in order, and the
        first pass is sure to be committed, so the second may overwrite what the first began from.
        """
        if len(self.parts) > 1:
            return None
        try:
            picks = from_dlpack(results)[Result.TOKEN.value]
        except (BufferError, RuntimeError):  # this PyTorch does not know the sampler's device
            return None
        is_near = picks.device == self.parts[0].site.device
        return partial(self._begin_whole, picks) if is_near else None

    def _begin_whole(self, picks: Tensor, feeds: Sequence[Feed]) -> "_Pass":
        if len(self.open) > 1 or not all(earlier.is_finished for earlier in self.open):
            raise InputError("a whole pass begins behind one finished pass at most")
        work = self._plan(feeds)._replace(awaited=self._awaited(picks, feeds))
        with room_for("a forward pass"), torch.inference_mode():
            logits = self.parts[0].logits(work, None, None)
        self.open.append(_Pass(self, work, None, logits))
        return self.open[-1]

    def _awaited(self, picks: Tensor, feeds: Sequence[Feed]) -> list[tuple[int, Tensor]]:
        """Windows keep their order from pass to pass, so there is mostly one run."""
        before = [span.feed for earlier in self.open for span in earlier.work.spans]
        ends = zip(before, accumulate(feed.rows for feed in before), strict=True)
        rows = {feed.slot: end - 1 for feed, end in ends if feed.rows == 1}
        runs: list[list[int]] = []
        first = 0
        for feed in feeds:
            if feed.awaits_pick:
                if (row := rows.get(feed.slot)) is None:
                    raise InputError("a feed awaits the pick of one row in the pass before")
                if runs and first - runs[-1][0] == row - runs[-1][1] == runs[-1][2]:
                    runs[-1][2] += 1
                else:
                    runs.append([first, row, 1])
            first += len(feed.tokens)
        return [(first, picks[row : row + count]) for first, row, count in runs]

    def _plan(self, feeds: Sequence[Feed]) -> Work:
        ahead = {span.feed.slot: span for earlier in self.open for span in earlier.work.spans}
        spans = [self._span(feed, ahead.get(feed.slot)) for feed in feeds]
        tokens = sum(len(feed.tokens) for feed in feeds)
        rows = sum(feed.rows for feed in feeds)
        padded = self.graph_size(tokens) if rows else None
        return Work(spans, tabulate(spans, padded or tokens), tokens, rows, padded)

    def graph_size(self, tokens: int) -> int | None:
        """Powers of two up to 16, then multiples of 16: few graphs, and little padding."""
        if tokens > self._captured_tokens:
            return None
        return 1 << (tokens - 1).bit_length() if tokens <= 16 else -(-tokens // 16) * 16

    def _span(self, feed: Feed, ahead: Span | None) -> Span:
        after = ahead.keeping(len(ahead.feed.tokens)) if ahead else self.marks[feed.slot]
        check_feed(feed, after.length, self)
        return Span(feed, after, self._next_version(feed.slot, after.version))

    def _next_version(self, slot: int, version: int) -> int:
        """A slot takes its versions in turn. It has one for each open pass, and one committed."""
        return 1 + slot * self._versions + version % self._versions

    def seek(self, slot: int, length: int) -> None:
        mark = self.marks[slot]
        check_seek(length, mark.length, self)
        # A slot that rewinds may be given any pages, which its last hidden state does not follow.
        self.marks[slot] = mark if length and not self.rewinds else Mark(length)

    def wipe(self, slot: int) -> None:
        self.seek(slot, 0)

    def state_bytes(self, length: int) -> int:
        rings = sum(min(length, held) * token_bytes for held, token_bytes in self._rings)
        return 0 if self.rewinds else self._fixed_bytes + rings + _TRAILER.size

    def snapshot(self, slot: int) -> Callable[[], Blob]:
        """It is copied on the device first, which is quick, so that the slot can go on."""
        mark, kept = self.marks[slot], []
        for stage in self.parts:
            with room_for("a snapshot"), stage.stream.entered():
                parts = [part.flatten().view(torch.uint8) for part in stage.state(slot, mark)]
                kept.append([torch.cat(parts)] if parts else [])
        trailer = _TRAILER.pack(mark.length, mark.pending)
        like = mtp.state(mark) if (mtp := self.parts[-1].mtp) else []
        return lambda: self._downloaded([kept.pop(0) for _ in self.parts], like, trailer)

    def restorer(self, snapshot: Blob) -> Callable[[int, int], None]:
        held, pending = _TRAILER.unpack(snapshot[-_TRAILER.size :].data)
        sizes = [_nbytes(stage.state(0, Mark(held, 0, pending))) for stage in self.parts]
        shares = torch.from_numpy(snapshot[: -_TRAILER.size]).split(sizes)
        with room_for("a snapshot"):
            arrived = [
                stage.stream.arrival(share) if len(share) else share
                for stage, share in zip(self.parts, shares, strict=True)
            ]

        def restore(slot: int, length: int) -> None:
            check_seek(length, held, self)
            mark = Mark(held, self._next_version(slot, 0), pending)
            for stage, share in zip(self.parts, arrived, strict=True):
                with stage.stream.entered():
                    if parts := stage.state(slot, mark):
                        torch._foreach_copy_(parts, laid_out(share, parts))
            self.marks[slot] = mark if length else Mark()

        return restore

    def copy_page(self, source: int, target: int) -> None:
        for stage in self.parts:
            with stage.stream.entered():
                for copy, part in zip(stage.page(target), stage.page(source), strict=True):
                    copy.copy_(part)

    def fence(self) -> None:
        for stage in self.parts:
            stage.stream.fence()

    def read_pages(self, pages: Sequence[int]) -> list[Blob]:
        like = mtp.store.page(0) if (mtp := self.parts[-1].mtp) else []
        return [self._downloaded([each.page(page) for each in self.parts], like) for page in pages]

    def write_pages(self, pages: Sequence[int], blobs: Sequence[Blob]) -> None:
        for page, blob in zip(pages, blobs, strict=True):
            rest = torch.from_numpy(blob)
            for stage in self.parts:
                with room_for("a copy of a page"):
                    stage.stream.upload(rest, parts := stage.page(page))
                rest = rest[_nbytes(parts) :]

    def is_finite(self, blob: Blob, *, page: bool) -> bool:
        if page:
            parts = [part for stage in self.parts for part in stage.page(0)]
        else:
            held, pending = _TRAILER.unpack(blob[-_TRAILER.size :].data)
            parts = [
                part for stage in self.parts for part in stage.state(0, Mark(held, 0, pending))
            ]
        return all(map(is_finite, laid_out(torch.from_numpy(blob), parts)))

    def _downloaded(
        self, shares: Sequence[list[Tensor]], like_mtp: Sequence[Tensor], trailer: bytes = b""
    ) -> Blob:
        """Each stage's tensors as bytes on the host. The last are the MTP head's, `like_mtp`."""
        blob = np.empty(sum(map(_nbytes, shares)) + len(trailer), np.uint8)
        rest = torch.from_numpy(blob)
        for stage, parts in zip(self.parts, shares, strict=True):
            with room_for("a copy to host memory"):
                stage.stream.download(parts, rest)
            rest = rest[_nbytes(parts) :]
        end = len(blob) - len(trailer)
        blob[end:] = list(trailer)
        # Zeros cost a few drafts. A NaN would keep the model's sound state off the disk.
        for part in laid_out(torch.from_numpy(blob)[end - _nbytes(like_mtp) :], like_mtp):
            if not is_finite(part):
                part.nan_to_num_(0, 0, 0)
        return blob

    def close(self) -> None:
        while self.parts:
            self.parts.pop().stream.close()
        gc.collect()  # a module and its stand-in hold each other, and the weights


def _nbytes(parts: Sequence[Tensor]) -> int:
    return sum(part.nbytes for part in parts)


@dataclass(eq=False)
class _Drafter:
    """The `MtpHead` protocol."""

    runner: Runner
    weight_bytes: int

    def propose(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[int]]:
        # The longest lines come first, so that each step runs the first rows of the one before.
        wanted = sorted(
            (pair for pair in zip(feeds, counts, strict=True) if pair[1] > 0), key=lambda p: -p[1]
        )
        with room_for("drafts"), torch.inference_mode():
            found = self.runner.parts[-1].draft(self._steps(wanted)) if wanted else []
        lines = {
            feed.slot: list(takewhile(NO_DRAFT.__ne__, (step[row] for step in found[:count])))
            for row, (feed, count) in enumerate(wanted)
        }
        return [lines.get(feed.slot, []) for feed in feeds]

    def _steps(self, wanted: Sequence[tuple[Feed, int]]) -> list[Work]:
        runner, steps = self.runner, []
        busy = {span.feed.slot for begun in runner.open for span in begun.work.spans}
        for feed, count in wanted:
            if len(feed.tokens) != 1 or feed.slot in busy:
                raise InputError("drafts follow one token, in a slot that is in no open pass")
            check_feed(feed, runner.marks[feed.slot].length + count - 1, runner)
        padded = runner.graph_size(len(wanted))
        for depth in range(wanted[0][1]):
            marks = [(feed, runner.marks[feed.slot]) for feed, count in wanted if count > depth]
            spans = [Span(feed, at._replace(length=at.length + depth), 0) for feed, at in marks]
            table = tabulate(spans, padded or len(wanted))
            steps.append(Work(spans, table, len(spans), len(spans), padded))
        return steps


@dataclass(eq=False)
class _Pass:
    runner: Runner
    work: Work
    handoff: Handoff | None
    logits: Tensor | None = None
    """Once the last stage is queued."""
    is_finished: bool = False

    def finish(self, launch: Launch, *, capturable: bool = False) -> Tensor | None:
        last, logits = self.runner.parts[-1], self.logits
        recorded = launch if logits is None and capturable and last.is_captured(self.work) else None
        try:
            with room_for("a forward pass"), torch.inference_mode():
                if logits is None:
                    logits = last.logits(self.work, self.handoff, recorded)
                if self.work.rows and not recorded:
                    with last.stream.entered():
                        launch(logits, last.stream.handle)
        except BaseException:
            self.discard()
            raise
        self.is_finished = True
        return logits if self.work.rows else None

    def commit(self, kept: Sequence[int]) -> None:
        check_kept([span.feed for span in self.work.spans], kept)
        self.runner.open.remove(self)
        for span, count in zip(self.work.spans, kept, strict=True):
            if count:
                self.runner.marks[span.feed.slot] = span.keeping(count)

    def discard(self) -> None:
        if self in self.runner.open:
            self.runner.open.remove(self)
