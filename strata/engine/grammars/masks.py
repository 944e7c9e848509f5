"""Token masks for the step loop, which asks for them and never computes one.

llguidance cannot be interrupted, and a short grammar can cost it minutes and gigabytes. So it runs
in worker processes, and one that passes a cap is killed. The replies that it served move to another
worker, which catches up from their tokens.

A grammar is first compiled in a worker that serves no reply. If that was quick, it may share a
worker with other quick ones. A slow one keeps its worker to itself.
"""

import hashlib
import itertools
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from strata.engine.grammars.process import LOST, WorkerProcess
from strata.engine.grammars.worker import Answer, Job, Setup
from strata.errors import InputError, ModelError, OutOfMemoryError, StrataError
from strata.text import Tokenizer
from strata.text.grammar import allows

# Seconds are processor time, so neither a busy machine nor a suspended one refuses a grammar.
COMPILE_SECONDS = 6.0
MASK_SECONDS = 3.0
MEMORY_BYTES = 512 * 2**20
"""What all workers together may grow by."""
CACHE_BYTES = 64 * 2**20
"""How much of that may stay in workers that serve no reply."""
SPARE_SECONDS, IDLE_SECONDS = 10.0, 60.0
"""An idle worker ends after the first of these, or after the second if it was the last one used."""

_QUICK_SECONDS = 0.1
_COMPILING_AT_ONCE = 3
_OWN_FAULT = 0.75  # a worker with less of the memory might have finished alone
_GRAMMARS_A_WORKER, _VERDICTS = 64, 1024
_WATCH_SECONDS, _IDLE_WATCH_SECONDS = 0.02, 1.0

_T = TypeVar("_T")


class Masks:
    """One reply's masks. The caller's thread and the workers' threads share it under one lock."""

    def __init__(self, grammars: "Grammars", number: int, lark: str, reply: Sequence[int]) -> None:
        self.number, self.lark = number, lark
        self.digest = hashlib.sha256(lark.encode(errors="replace")).digest()
        self.reply = list(reply)
        self.failure: StrataError | None = None
        """Why there will be no more masks."""
        self.limit: str | None = None
        """Why a mask is empty, if the grammar ran into one of llguidance's own limits."""
        self.asked: list[int] | None = None
        """The drafts whose masks are being computed."""
        self.worker: _Worker | None = None
        self.sent: int | None = None
        """How much of the reply its worker has."""
        self.crashes = 0
        self._grammars = grammars
        self._rows: dict[tuple[int, ...], NDArray[np.int32]] = {}  # by the drafts before each

    def commit(self, tokens: Sequence[int]) -> None:
        """Move past tokens that were emitted."""
        with self._grammars.changed:
            self.reply += tokens
            passed, count = tuple(tokens), len(tokens)
            self._rows = {k[count:]: row for k, row in self._rows.items() if k[:count] == passed}

    def ask(self, drafts: Sequence[int] = ()) -> bool:
        """Have the masks for `drafts` computed. Returns whether this call began that work."""
        with self._grammars.changed:
            if self.failure or self.asked is not None or self.allowed(drafts) is not None:
                return False
            self.asked = list(drafts)
            self._grammars.post(self)
            return True

    def allowed(self, drafts: Sequence[int] = ()) -> int | None:
        """How many of the drafts the grammar allows, or None if their masks are not ready."""
        for count in range(len(drafts) + 1):
            if (row := self._rows.get(tuple(drafts[:count]))) is None:
                return None
            if count == len(drafts) or not self._grammars.goes_on(row, drafts[count]):
                break
        return count

    def rows(self, drafts: Sequence[int] = ()) -> NDArray[np.int32]:
        """A mask before each draft, and one after. Those behind a forbidden draft allow all."""
        masks = self.first_row(len(drafts) + 1)
        for count in range(1, len(masks)):
            masks[count] = self._rows.get(tuple(drafts[:count]), -1)
        return masks

    def first_row(self, rows: int) -> NDArray[np.int32]:
        """The next token's mask, and then rows that allow everything."""
        masks = np.full((rows, len(self._rows[()])), -1, np.int32)
        masks[0] = self._rows[()]
        return masks

    def close(self) -> None:
        """Stop all work for this reply."""
        self._grammars.release(self)

    def take(self, masks: NDArray[np.int32], drafts: list[int], length: int) -> None:
        """Keep masks that follow the reply's first `length` tokens. It may have grown since."""
        since = self.reply[length:]
        for count, row in enumerate(masks):
            if drafts[:count][: len(since)] == since:
                self._rows[tuple(drafts[len(since) : count])] = row
            if count < len(drafts) and not self._grammars.goes_on(row, drafts[count]):
                break


class _Worker:
    """The engine's record of one worker: whom it serves, and what it holds."""

    def __init__(self) -> None:
        self.replies: set[Masks] = set()
        self.queue: deque[Masks] = deque()
        self.compiled: dict[bytes, None] = {}
        """The least recently used first."""
        self.drop: list[int | bytes] = []
        self.running: Masks | None = None
        self.opening = False
        """Whether the running job is its reply's first here, which may compile and catch up."""
        self.idle_since = time.monotonic()
        self.process: WorkerProcess | None = None
        """From when it is ready for jobs."""

    def note_use(self, grammar: bytes) -> None:
        self.compiled[grammar] = self.compiled.pop(grammar, None)
        if len(self.compiled) > _GRAMMARS_A_WORKER:
            self.drop.append(oldest := next(iter(self.compiled)))
            del self.compiled[oldest]

    @property
    def grown_bytes(self) -> int:
        return self.process.grown_bytes if self.process else 0

    @property
    def is_free(self) -> bool:
        return not (self.replies or self.running)


class Grammars:
    """The workers of one engine. `vocab` is the width of the model's logits."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self.changed = threading.Condition()
        self.compilations = 0
        self._tokenizer, self._vocab = tokenizer, vocab
        self._numbers = itertools.count()
        self._workers: list[_Worker] = []
        self._unplaced: list[Masks] = []
        self._quick: dict[bytes, bool] = {}
        self._refused: dict[bytes, str] = {}
        self._watching = False

    def open(self, lark: str, reply: Sequence[int] = ()) -> Masks:
        """Begin to compile a grammar. `reply` is what a resumed request has sent so far."""
        masks = Masks(self, next(self._numbers), lark, reply)
        if not self._tokenizer.stop_tokens:
            masks.failure = InputError("a grammar needs a model with an end-of-text token")
        masks.ask()
        return masks

    def wait(self, masks: Iterable[Masks], seconds: float, *, for_all: bool) -> None:
        """Until all of them have their answers, or until one has."""
        pending, enough = list(masks), all if for_all else any
        with self.changed:
            self.changed.wait_for(lambda: enough(each.asked is None for each in pending), seconds)

    def warm_up(self) -> None:
        """Do now what would hold the interpreter, and so every stream, at the first grammar."""
        self._tokenizer.vocabulary.encode("a", controls=False)
        _ = self._setup

    def close(self) -> None:
        with self.changed:
            self._unplaced.clear()
            for worker in list(self._workers):
                worker.replies.clear()
                self._end(worker)

    def goes_on(self, mask: NDArray[np.int32], token: int) -> bool:
        return token not in self._tokenizer.stop_tokens and allows(mask, token)

    def post(self, masks: Masks) -> None:
        if masks.worker:
            masks.worker.queue.append(masks)
            self.changed.notify_all()
        else:
            self._unplaced.append(masks)
            self._place()

    def release(self, masks: Masks) -> None:
        with self.changed:
            masks.asked = None
            self._unplaced = [each for each in self._unplaced if each is not masks]
            self._detach(masks)
            self._place()

    # Which worker serves which reply.

    def _place(self) -> None:
        """The shortest go first, so that ordinary schemas do not queue behind large ones."""
        waiting, self._unplaced = sorted(self._unplaced, key=lambda each: len(each.lark)), []
        for masks in waiting:
            if masks.digest in self._refused:
                masks.failure, masks.asked = InputError(self._refused[masks.digest]), None
            elif worker := self._home(masks.digest):
                masks.worker = worker
                worker.replies.add(masks)
                worker.queue.append(masks)
            else:
                self._unplaced.append(masks)
        self.changed.notify_all()

    def _home(self, digest: bytes) -> _Worker | None:
        for worker in self._workers:
            if any(masks.digest == digest for masks in worker.replies):
                return worker
        if self._quick.get(digest) and (shared := self._shared()):
            return shared[0]
        free = [worker for worker in self._workers if worker.is_free]
        if free:
            return max(free, key=lambda worker: (digest in worker.compiled, worker.idle_since))
        on_trial = sum(
            not worker.replies or any(each.digest not in self._quick for each in worker.replies)
            for worker in self._workers
        )
        return self._start() if on_trial < _COMPILING_AT_ONCE else None

    def _shared(self) -> list[_Worker]:
        return [
            worker
            for worker in self._workers
            if worker.replies and all(self._quick.get(each.digest) for each in worker.replies)
        ]

    def _regroup(self, worker: _Worker, digest: bytes) -> None:
        """A quick grammar leaves its worker free for the next; a slow one leaves its company."""
        alike = [masks for masks in worker.replies if masks.digest == digest]
        alone = len(alike) == len(worker.replies)
        if (alone and len(self._shared()) > 1) if self._quick[digest] else not alone:
            self._move(alike)

    def _move(self, replies: Iterable[Masks]) -> None:
        for masks in list(replies):
            self._detach(masks)
            if masks.asked is not None:
                self._unplaced.append(masks)

    def _detach(self, masks: Masks) -> None:
        if worker := masks.worker:
            worker.replies.discard(masks)
            worker.queue = deque(each for each in worker.queue if each is not masks)
            worker.drop.append(masks.number)
            worker.idle_since = time.monotonic()
        masks.worker = masks.sent = None

    def _fail(self, masks: Masks, error: StrataError) -> None:
        masks.failure, masks.asked = error, None
        self._detach(masks)

    def _refuse(self, worker: _Worker, masks: Masks, why: str) -> None:
        """A grammar that did not compile is not tried again."""
        if worker.opening and masks.digest not in worker.compiled:
            _remember(self._refused, masks.digest, why)
            self._move(each for each in worker.replies if each.digest == masks.digest)
        self._unplaced = [each for each in self._unplaced if each is not masks]
        self._fail(masks, InputError(why))

    # A worker's life. Each has a thread here, which carries its jobs and answers.

    @cached_property
    def _setup(self) -> bytes:
        tokenizer = self._tokenizer
        spellings = [tokenizer.token_bytes(token) for token in range(self._vocab)]
        controls = tokenizer.vocabulary.controls
        return pickle.dumps(Setup(os.getpid(), spellings, controls, tokenizer.stop_tokens))

    def _start(self) -> _Worker:
        self._workers.append(worker := _Worker())
        threading.Thread(target=self._attend, args=(worker,), daemon=True).start()
        if not self._watching:
            self._watching = True
            threading.Thread(target=self._watch, daemon=True).start()
        return worker

    def _end(self, worker: _Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            if worker.process:
                worker.process.kill()
            self._move(worker.replies)
            self._place()

    def _attend(self, worker: _Worker) -> None:
        why = "it ended"
        try:
            with WorkerProcess.start(self._setup, self._tokenizer.vocabulary) as process:
                worker.process = process
                while job := self._next_job(worker):
                    answer = process.run(job)
                    with self.changed:
                        if worker in self._workers:
                            self._answered(worker, job, answer)
        except LOST as error:
            why = str(error)
        finally:
            with self.changed:
                if worker in self._workers:
                    self._lost(worker, why)

    def _lost(self, worker: _Worker, why: str) -> None:
        if worker.process is None:
            for masks in list(worker.replies):
                self._fail(masks, ModelError(f"the grammar compiler could not start: {why}"))
        elif (suspect := worker.running) and suspect.worker is worker:
            suspect.crashes += 1  # the first may have been somebody's kill
            if suspect.crashes > 1:
                self._refuse(worker, suspect, "the grammar cannot be used: it crashes the compiler")
        self._end(worker)

    def _next_job(self, worker: _Worker) -> Job | None:
        with self.changed:
            self.changed.wait_for(lambda: worker.queue or worker not in self._workers)
            if worker not in self._workers:
                return None
            masks = worker.running = worker.queue.popleft()
            worker.opening = masks.sent is None
            drop, worker.drop = worker.drop, []
            if worker.opening and masks.digest not in worker.compiled:
                self.compilations += 1
                return Job(masks.number, masks.digest, masks.lark, [], [], drop)
            tokens, masks.sent = masks.reply[masks.sent :], len(masks.reply)
            return Job(masks.number, masks.digest, None, tokens, masks.asked or [], drop)

    def _answered(self, worker: _Worker, job: Job, answer: Answer) -> None:
        masks, worker.running = worker.running, None
        assert masks
        if answer.masks is None and answer.error is not None:
            self._refuse(worker, masks, answer.error)
        else:
            if answer.masks is None and masks.worker:
                worker.queue.appendleft(masks)
            elif answer.masks is not None and masks.sent is not None:  # else it has been closed
                masks.take(answer.masks, job.drafts, masks.sent)
                masks.limit, masks.asked = answer.error, None
            if worker.opening:
                worker.note_use(job.grammar)
            quick = self._quick.get(job.grammar, True) and answer.seconds < _QUICK_SECONDS
            if worker.opening or not quick:
                _remember(self._quick, job.grammar, quick)
                self._regroup(worker, job.grammar)
        self._place()

    # The caps.

    def _watch(self) -> None:
        while True:
            with self.changed:
                self._watching = bool(self._workers)
                if not self._watching:
                    return
                self._cap_time()
                self._cap_memory()
                self.changed.wait_for(self._in_use, _IDLE_WATCH_SECONDS)
            time.sleep(_WATCH_SECONDS)

    def _in_use(self) -> bool:
        return not all(worker.is_free for worker in self._workers)

    def _cap_time(self) -> None:
        for worker in list(self._workers):
            seconds = worker.process.measure() if worker.process else 0.0
            if seconds > _QUICK_SECONDS and not worker.replies:
                self._end(worker)  # nobody wants the answer any more
            elif seconds > (cap := COMPILE_SECONDS if worker.opening else MASK_SECONDS):
                self._stop(worker, f"{cap:g} s of processor time")

    def _cap_memory(self) -> None:
        idle = [worker for worker in self._workers if worker.is_free]
        idle.sort(key=lambda worker: -worker.idle_since)
        kept = cached = 0
        for worker in idle:
            stale = time.monotonic() - worker.idle_since > (SPARE_SECONDS if kept else IDLE_SECONDS)
            if stale or cached + worker.grown_bytes > CACHE_BYTES:
                self._end(worker)
            else:
                kept, cached = kept + 1, cached + worker.grown_bytes
        if sum(worker.grown_bytes for worker in self._workers) > MEMORY_BYTES:
            self._shed(max(self._workers, key=lambda worker: worker.grown_bytes))

    def _shed(self, largest: _Worker) -> None:
        cap, masks = f"{MEMORY_BYTES >> 20} MiB of memory", largest.running
        if masks is None or (masks.digest in largest.compiled and len(largest.compiled) > 1):
            self._end(largest)  # other grammars may be to blame, and a new worker holds fewer
        elif largest.grown_bytes < _OWN_FAULT * MEMORY_BYTES:
            why = f"the grammars in use take over {cap} together; send the request again"
            self._fail(masks, OutOfMemoryError(why))
            self._end(largest)
        else:
            self._stop(largest, cap)

    def _stop(self, worker: _Worker, cap: str) -> None:
        if masks := worker.running:
            work = "compiling it" if worker.opening else "a token's mask"
            why = f"the grammar cannot be used: {work} takes over {cap}; simplify the schema"
            self._refuse(worker, masks, why)
        self._end(worker)


def _remember(verdicts: dict[bytes, _T], digest: bytes, verdict: _T) -> None:
    verdicts.pop(digest, None)
    verdicts[digest] = verdict
    if len(verdicts) > _VERDICTS:
        del verdicts[next(iter(verdicts))]
