"""The three steps of a call, the same on every backend: load, launch, collect."""

import logging
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.errors import InputError
from strata.kernels import recipe
from strata.kernels.arrays import HOST, LOGIT_TYPES, View, host_bits, view_of
from strata.kernels.batch import Batch, pack
from strata.kernels.window import Array, Logprobs, Picks, Status, Verdict, Window
from strata.sampling import MAX_TOP_LOGPROBS

log = logging.getLogger("strata")

BAD_PROBABILITIES = 3
"""A row's status that callers never see: it becomes an error."""


class Result(IntEnum):
    """The lines of the int32 results, each with an entry for every row."""

    TOKEN = 0
    STATUS = 1
    ACCEPTED = 2  # at a window's first row: how many drafts hold, or -1 if it is flagged


Results = NDArray[np.int32]
Launch = Callable[[int | None], None]
"""Queues a kernel on a stream."""
STATUSES = tuple(Status)
OK = Status.OK  # a member is slow to look up
_TOKEN, _STATUS = Result.TOKEN.value, Result.STATUS.value

SCORES = struct.Struct(f"<QfI{MAX_TOP_LOGPROBS}i{MAX_TOP_LOGPROBS}f")
"""Mirrors `Scores` in source/logprobs.h: what a row's log-probabilities are worked out from."""


class Picker(ABC):
    """Buffers for up to `max_rows` rows of one vocabulary."""

    capturable = False
    """Whether `launch` may be recorded in a graph."""
    marks = False
    """Whether it has `mark`, and `device_results` that the next forward pass can read."""
    expects_copies = False

    def __init__(self, backend: str, vocab: int, max_rows: int, guard: bool) -> None:
        if not 0 < vocab <= recipe.MAX_VOCAB:
            raise InputError(f"the vocabulary must hold 1 to {recipe.MAX_VOCAB} ids, not {vocab}")
        self.backend = backend
        self.vocab = vocab
        self.max_rows = max_rows
        self.guard = guard
        self.batch = pack((), vocab)
        self.stream: int | None = None
        """Of the latest load or launch: where the next load goes, and what `collect` waits on."""
        self._scores: Any = b""
        """After `_wait`: the bytes of each row's `SCORES`."""

    def load(self, windows: Sequence[Window], stream: int | None = None) -> None:
        """Set what the next launch, or the next run of a captured one, does."""
        self.load_batch(pack(windows, self.vocab), stream)

    def load_batch(self, batch: Batch, stream: int | None = None) -> None:
        if batch.rows > self.max_rows:
            raise InputError(f"{batch.rows} rows do not fit a plan for {self.max_rows}")
        self.stream = self.stream if stream is None else stream
        self._upload(batch)
        self.batch = batch

    def launch(self, logits: Array, stream: int | None = None) -> None:
        """Queue the kernels. Rows past the loaded ones are padding."""
        self.launch_view(view_of("logits", logits, LOGIT_TYPES, stream), stream)

    def launch_view(self, logits: View, stream: int | None = None) -> None:
        rows, vocab = logits.shape
        if vocab != self.vocab or not self.batch.rows <= rows <= self.max_rows:
            raise InputError(
                f"logits must have {self.batch.rows} to {self.max_rows} rows of"
                f" {self.vocab}, not shape {logits.shape}"
            )
        self.stream = self.stream if stream is None else stream
        self._run(logits)

    def mark(self) -> None:  # noqa: B027  (a launch on the host has ended when it returns)
        """Let the wait for the latest launch leave out what is queued on its stream from now on."""

    def scan_ahead(self, logits: View, stream: int) -> Launch | None:
        """Begin a launch with the loaded records, before its words are loaded. Returns the rest of
        the launch, or None if nothing was begun.
        """
        return None

    def results(self) -> Results:
        """Wait, and give the lines of the results for the loaded rows, until the next launch."""
        results = self._wait()[:, : self.batch.rows]
        if self.batch.probabilities and BAD_PROBABILITIES in results[_STATUS]:
            raise InputError("draft_probabilities must lie from 0 to 1, and no row may be all 0")
        return results

    def picks(self) -> Picks:
        """Wait, and give each loaded row its result."""
        results = self.results()
        tokens, statuses = results[_TOKEN].tolist(), results[_STATUS]
        status = [OK] * len(tokens)
        if statuses.tobytes().strip(b"\0"):
            status = [STATUSES[each] for each in statuses.tolist()]
        if not (wanted := self.batch.logprobs):
            return Picks(tokens, status)
        scores, count = self._scores, wanted[0]  # a caller's rows all want the same
        rows = enumerate(tokens)
        return Picks(
            tokens, status, [_logprobs(scores, n, count) if t >= 0 else None for n, t in rows]
        )

    def collect(self) -> list[Verdict]:
        """Wait, and give each loaded window its verdict."""
        tokens, statuses, accepted = self.results().tolist()
        firsts, wanted = self.batch.firsts, self.batch.logprobs
        if not (wanted or any(statuses)):
            return [Verdict(tokens[first : first + accepted[first] + 1], OK) for first in firsts]
        scores, verdicts = self._scores, []
        for first in firsts:
            last, flagged, logprobs = first + accepted[first], None, None
            if last < first:
                status, flagged = Status.NONFINITE, statuses.index(Status.NONFINITE, first) - first
            else:
                status = STATUSES[statuses[last]]
            end = max(last + (status is OK), first)
            if first in wanted:
                logprobs = [_logprobs(scores, row, wanted[first]) for row in range(first, end)]
            verdicts.append(Verdict(tokens[first:end], status, flagged, logprobs))
        return verdicts

    def new_probabilities(self, rows: int) -> Array:
        """float32 `[rows, vocab]`, where the kernels reach it most cheaply."""
        return np.zeros((rows, self.vocab), np.float32)

    @property
    @abstractmethod
    def device_results(self) -> Array:
        """The results as an array on the backend's device. Every launch overwrites it."""

    @abstractmethod
    def _upload(self, batch: Batch) -> None: ...

    @abstractmethod
    def _run(self, logits: View) -> None: ...

    @abstractmethod
    def _wait(self) -> Results: ...

    def _copied_to_host(self, logits: View, reader: str) -> NDArray[Any]:
        if logits.device != reader and not self.expects_copies:
            _announce_copy(logits.device, self.backend)
        return host_bits(logits)


def _logprobs(scores: Any, row: int, wanted: int) -> Logprobs:
    mass, picked, count, *top = SCORES.unpack_from(scores, row * SCORES.size)
    count, values = min(count, wanted), top[MAX_TOP_LOGPROBS:]
    best, spread = values[0], math.log(mass / 2**recipe.WEIGHT_BITS)
    logprobs = [value - best - spread for value in values[:count]]
    return Logprobs(picked - best - spread, tuple(zip(top[:count], logprobs, strict=True)))


@cache
def _announce_copy(device: str, backend: str) -> None:
    where = "the CPU" if device == HOST else device
    log.warning("the logits lie on %s, so they are copied to the %s backend", where, backend)
