"""The Model protocol on llama.cpp, which computes logits and nothing else.

llama.cpp keeps all state in its sequences, so this runner has no pages: a slot is a sequence, and a
snapshot is all of one.

Removing tokens from llama.cpp's memory only frees their cells. Attention goes on reading those
cells under its mask, and 0 x NaN is NaN. The one call that overwrites them clears every slot. So
when NaN may lie in free cells, the runner sets the slots in use aside and zeroes the whole memory.
Where slots share their cells, one's NaN reaches the others in the same way. So while any slot may
hold NaN, each runs with the others set aside.
"""

import logging
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from strata.config import MAX_WINDOW_ROWS
from strata.errors import ModelError, StrataError
from strata.kernels.window import Array
from strata.models.checks import check_feed, check_seek
from strata.models.gguf import state
from strata.models.gguf.context import Context, Rows, State
from strata.models.gguf.mtp import Head
from strata.models.gguf.rollback import Arranger, Calls
from strata.models.gguf.room import Room
from strata.models.gguf.shape import measure
from strata.models.protocol import Blob, Feed, Launch, Unpaged

# A snapshot is llama.cpp's state, then the head's, then the size of that and the number of tokens.
_TRAILER = struct.Struct("<qq")

_log = logging.getLogger(__name__)


@dataclass
class _Read:
    """A pass that llama.cpp has read whole, and what it takes to keep only some of it."""

    feeds: Sequence[Feed]
    calls: Calls | None
    """How it was laid out so that recurrent state can be rolled back, if it could be."""
    copies: dict[int, State]
    """Of the recurrent state before it."""
    queued: Sequence[Feed] = ()
    """The call whose results have not been waited for."""
    logits: dict[int, Rows] = field(default_factory=dict)
    hidden: dict[int, Rows] = field(default_factory=dict)
    all_logits: Rows | None = None
    """If one call gave them in order, so that they need no copy."""

    @property
    def poisoned(self) -> set[int]:
        """NaN in a hidden state reaches every logit of its row, so one column tells."""
        return {slot for slot, rows in self.logits.items() if not np.isfinite(rows[:, 0]).all()}


class GgufRunner(Unpaged):
    runner = "llama.cpp"
    device = "cpu"  # llama.cpp hands over its logits in host memory, wherever the layers run
    stages = 1
    mtp: Head | None

    def __init__(
        self,
        memory: Context,
        room: Room,
        *,
        mtp: Head | None,
        max_chunk: int,
        rows_a_read: int,
        weight_bytes: int,
        sliding_window: int,
        hardware: str,
        gpu: str | None,
        arithmetic: str,
        checks_snapshots: bool,
    ) -> None:
        super().__init__(room.slots, room.context, room.tokens)
        self.vocab = memory.vocab
        self.mtp = mtp
        self.max_rows = room.slots * MAX_WINDOW_ROWS
        self.max_chunk = max_chunk
        self.weight_bytes = weight_bytes
        self.hardware = hardware
        self.gpu = gpu
        self.arithmetic = arithmetic
        self._memory = memory
        self._room = room
        self._arranger = Arranger(
            depth=memory.rollback,
            micro_batch=memory.micro_batch,
            shares_cells=room.is_shared,
            rows_a_read=rows_a_read,
        )
        self._checks_snapshots = checks_snapshots
        self._lengths = [0] * room.slots
        self._resident: set[int] = set()  # slots that have cells
        self._aside: dict[int, State] = {}  # and those whose cells wait in host memory
        self._tainted: set[int] = set()  # slots whose cells in use may hold NaN
        self._must_zero = False  # whether free cells may
        self._emptied = [0] * room.slots  # how often, which tells a slot's conversations apart
        self._findings: list[tuple[int, int]] = []  # of NaN in snapshots: a slot, and that count
        self._spoilt: set[int] = set()  # slots that hold NaN, whatever their logits show
        self._shape = measure(memory, sliding_window)
        self.rewinds = not (self._shape.recurrent or sliding_window)

    def begin(self, feeds: Sequence[Feed]) -> "GgufPass":
        """Queues the whole pass, so that the sampler is loaded while a GPU runs it."""
        for feed in feeds:
            check_feed(feed, self._lengths[feed.slot], self)
        self._heed_findings()
        return GgufPass(self, self._read(feeds, apart=self._must_read_apart))

    def seek(self, slot: int, length: int) -> None:
        check_seek(length, self._lengths[slot], self)
        self._must_cut(slot, length)
        if self.mtp:
            self.mtp.cut(slot, length)

    def wipe(self, slot: int) -> None:
        self._tainted.add(slot)
        self.seek(slot, 0)

    def state_bytes(self, length: int) -> int:
        head = self.mtp.state_bytes(length) if self.mtp else 0
        return self._shape.nbytes(length) + head + _TRAILER.size

    def snapshot(self, slot: int) -> Callable[[], Blob]:
        """llama.cpp serves one thread, so the copy is made at once. Only the check is left."""
        self._bring_back(slot)
        length, emptied = self._lengths[slot], self._emptied[slot]
        head = self.mtp.save(slot) if self.mtp else np.empty(0, np.uint8)
        rest = np.concatenate([head, np.frombuffer(_TRAILER.pack(len(head), length), np.uint8)])
        blob = self._memory.save(slot, spare=len(rest))
        blob[-len(rest) :] = rest

        def checked() -> Blob:
            # Quantised arithmetic can round NaN away before it reaches any logit.
            is_finite = not self._checks_snapshots or state.is_finite(blob[: -len(rest)], length)
            if is_finite is None:
                self._checks_snapshots = False
                _log.warning(
                    "this model's saved state cannot be checked for NaN, so it is cached in "
                    "memory only; the guard still checks its logits"
                )
            elif not is_finite:
                self._findings.append((slot, emptied))
                raise ModelError("the conversation's state holds NaN")
            return blob

        return checked

    def restorer(self, snapshot: Blob) -> Callable[[int, int], None]:
        def restore(slot: int, length: int) -> None:
            self.seek(slot, 0)
            self._aside[slot], head, self._lengths[slot] = _parts(snapshot)
            if self.mtp:
                self.mtp.load(slot, head, self._lengths[slot])
            self.seek(slot, length)

        return restore

    def is_finite(self, blob: Blob, *, page: bool) -> bool:
        own, head, length = _parts(blob)
        parts = [own, self.mtp.cells(head)] if self.mtp else [own]
        return all(state.is_finite(part, length) for part in parts)

    def close(self) -> None:
        if self.mtp:
            self.mtp.close()
        self._memory.close()
        self._memory.weights.close()

    @property
    def _must_read_apart(self) -> bool:
        return self._room.is_shared and bool(self._tainted)

    def _await(self, read: _Read) -> _Read:
        self._gather(read)
        has_neighbours = self._room.is_shared and len(self._resident) > 1
        if has_neighbours and read.poisoned and self._can_take_back(read):
            self._take_back(read)
            read = self._read(read.feeds, apart=True)
            self._gather(read)
        for slot in self._spoilt & read.logits.keys():
            read.logits[slot][:] = np.nan
        self._tainted |= read.poisoned
        return read

    def _heed_findings(self) -> None:
        while self._findings:
            slot, emptied = self._findings.pop()
            self._must_zero = True
            if emptied == self._emptied[slot]:
                self._tainted.add(slot)
                self._spoilt.add(slot)

    def _read(self, feeds: Sequence[Feed], *, apart: bool) -> _Read:
        read = _Read(feeds, None, {})
        if self._shape.recurrent:
            read.calls = None if apart else self._laid_out(feeds)
            for feed in filter(lambda feed: self._needs_copy(feed, read), feeds):
                self._bring_back(feed.slot)
                read.copies[feed.slot] = self._memory.save(feed.slot, recurrent_only=True)
        try:
            self._run(read, apart=apart)
        except StrataError as error:  # llama.cpp keeps the micro-batches that it got through
            if not self._can_take_back(read):
                raise ModelError(f"recurrent state was lost in mid-window: {error}") from error
            self._take_back(read)
            raise
        return read

    def _laid_out(self, feeds: Sequence[Feed]) -> Calls | None:
        calls = self._arranger.arrange(feeds)
        ends = list(self._lengths)
        for feed in (feed for call in calls or () for feed in call):
            ends[feed.slot] += len(feed.tokens)
        return calls if max(ends) <= self.context and sum(ends) <= self._room.tokens else None

    def _needs_copy(self, feed: Feed, read: _Read) -> bool:
        """A rollback cannot reach the start of a pass. Only a copy can."""
        may_be_rerun = self._room.is_shared and len(read.feeds) > 1  # after a neighbour's NaN
        may_lack_memory = any(len(each.tokens) > each.rows for each in read.feeds)
        may_lose_drafts = read.calls is None and len(feed.tokens) > 1
        may_go_back = not feed.certain or may_lose_drafts or may_be_rerun or may_lack_memory
        return may_go_back and self._lengths[feed.slot] > 0

    def _run(self, read: _Read, *, apart: bool) -> None:
        for call in [[feed] for feed in read.feeds] if apart else read.calls or [[*read.feeds]]:
            self._gather(read)
            if apart or self._must_zero:
                self._set_all_aside()
            for feed in call:
                self._bring_back(feed.slot)
                self._resident.add(feed.slot)
            # Else llama.cpp reads the weights once for each run of slots that are in order.
            read.queued = sorted(call, key=lambda feed: feed.slot)
            self._memory.queue((feed, self._lengths[feed.slot]) for feed in read.queued)

    def _gather(self, read: _Read) -> None:
        call, read.queued = read.queued, ()
        if not call:
            return
        logits = self._memory.logits()
        if call == list(read.feeds):
            read.all_logits = logits
        else:
            logits = logits.copy()
        hidden = self._memory.hidden() if self.mtp else logits[:0]
        rows = {feed.slot: feed.rows for feed in read.feeds}
        for feed in call:
            read.logits[feed.slot], logits = logits[: rows[feed.slot]], logits[feed.rows :]
            count = len(feed.tokens)
            read.hidden[feed.slot], hidden = hidden[:count], hidden[count:]

    def _can_take_back(self, read: _Read) -> bool:
        slots = (feed.slot for feed in read.feeds if feed.slot not in read.copies)
        return not any(map(self._has_moved_on, slots))

    def _has_moved_on(self, slot: int) -> bool:
        """Whether it has recurrent state to keep, and that has read tokens of an open pass."""
        return self._shape.recurrent and 0 < self._lengths[slot] < self._memory.length(slot)

    def _take_back(self, read: _Read) -> None:
        for feed in read.feeds:
            self._to_start(feed.slot, read)

    def _to_start(self, slot: int, read: _Read) -> None:
        if slot in read.copies:
            self._bring_back(slot)
            self._memory.load(slot, read.copies[slot], recurrent_only=True)
        elif self._has_moved_on(slot):
            raise ModelError("llama.cpp cannot take a window out of recurrent state")
        self._must_cut(slot, self._lengths[slot])

    def _settle(self, read: _Read, kept: Sequence[int]) -> None:
        """Keep the first tokens of each feed."""
        fed = {f.slot: len(f.tokens) for call in read.calls or [[*read.feeds]] for f in call}
        again, ends = [], {}
        for feed, count in zip(read.feeds, kept, strict=True):
            slot = feed.slot
            ends[slot] = self._lengths[slot] + count
            can_cut = not self._shape.recurrent or (count and read.calls)
            if count < fed[slot] and not (can_cut and self._cut(slot, ends[slot])):
                self._to_start(slot, read)
                again += [Feed(slot, feed.tokens[:count], 0)] if count else []
            if self.mtp and count:
                self.mtp.extend(slot, feed.tokens[:count], read.hidden[slot][:count])
        if again:
            self._run(_Read(again, None, {}), apart=self._must_read_apart)
        for slot, end in ends.items():
            self._lengths[slot] = end

    def _must_cut(self, slot: int, length: int) -> None:
        if not self._cut(slot, length):
            raise ModelError(f"llama.cpp cannot cut this model's state back to {length} tokens")

    def _cut(self, slot: int, length: int) -> bool:
        """Returns whether llama.cpp could."""
        self._must_zero |= slot in self._tainted
        if length:
            self._bring_back(slot)
        else:
            self._aside.pop(slot, None)
            self._emptied[slot] += 1
            for slots in self._resident, self._tainted, self._spoilt:
                slots.discard(slot)
        if is_cut := self._memory.forget(slot, length):
            self._lengths[slot] = length
        return is_cut

    def _set_all_aside(self) -> None:
        self._aside |= {slot: self._memory.save(slot) for slot in self._resident}
        self._resident.clear()
        self._memory.zero()
        self._must_zero = False

    def _bring_back(self, slot: int) -> None:
        if slot in self._aside:
            self._memory.load(slot, self._aside.pop(slot))
            self._resident.add(slot)


def _parts(snapshot: Blob) -> tuple[State, State, int]:
    head_bytes, length = _TRAILER.unpack(snapshot[-_TRAILER.size :].data)
    end = len(snapshot) - _TRAILER.size
    return snapshot[: end - head_bytes], snapshot[end - head_bytes : end], length


class GgufPass:
    def __init__(self, runner: GgufRunner, queued: _Read) -> None:
        self._runner = runner
        self._feeds = queued.feeds
        self._queued: _Read | None = queued
        self._read: _Read | None = None

    def finish(self, launch: Launch, *, capturable: bool = False) -> Array | None:
        self._wait()
        assert self._read
        if not (rows := [self._read.logits[feed.slot] for feed in self._feeds if feed.rows]):
            return None
        if (logits := self._read.all_logits) is None:
            logits = np.concatenate(rows)
        launch(logits, None)
        return logits

    def commit(self, kept: Sequence[int]) -> None:
        read, self._read = self._read, None
        if read is not None:
            self._runner._settle(read, kept)

    def discard(self) -> None:
        self._wait()  # even a pass that nobody finished may have left NaN
        self.commit([0] * len(self._feeds))

    def _wait(self) -> None:
        queued, self._queued = self._queued, None
        if queued is not None:
            self._read = self._runner._await(queued)
