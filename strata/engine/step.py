"""The step loop: plan a pass, run it, commit it. The scheduler makes every decision."""

import logging
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from strata.core.plan import Outcome, Part
from strata.core.request import Done, Event, Failed, Request
from strata.core.scheduler import Scheduler
from strata.engine.disk import Disk
from strata.engine.grammars.masks import Grammars
from strata.engine.proposers.protocol import Proposer
from strata.engine.rows import Rows, unused_window
from strata.engine.timing import Stopwatch
from strata.engine.transfers import Transfers
from strata.errors import InputError, OutOfMemoryError
from strata.kernels.picker import Picker
from strata.kernels.window import Array, Window
from strata.models.protocol import Feed, Model, Pass
from strata.text import Tokenizer

log = logging.getLogger("strata")

_MEMORY_ADVICE = "shorten the prompt, or lower --context or --slots"
# A pass waits this long for each sequence's masks, up to a limit, and then leaves without them.
_MASK_GRACE_SECONDS, _MOST_GRACE_SECONDS = 0.002, 0.01
_IDLE_SECONDS = 0.01  # with nothing to run, `step` returns this often


class _InFlight(NamedTuple):
    """A pass that has begun."""

    parts: list[Part]
    forward: Pass


class Engine:
    """Submit requests under keys of your choice, and call `step` while it is `busy`.

    It is not safe to share between threads.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        picker: Picker,
        scheduler: Scheduler,
        *,
        proposers: Sequence[Proposer],
        pipelined: bool = False,
        disk: Disk | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.picker = picker
        self.scheduler = scheduler
        self.proposers = proposers
        self.transfers = Transfers(model, scheduler, disk)
        self._pipelined = pipelined and model.stages > 1
        self._begin_whole = model.whole_passes(picker.device_results) if picker.marks else None
        self.runs_ahead = self._begin_whole is not None and model.device != "cpu"
        """Whether the next pass is queued before this one's picks are read. The CPU would gain
        nothing. Tests and benchmarks may change it while no request is open."""
        self.grammars = Grammars(tokenizer, model.vocab)
        weakref.finalize(self, self.grammars.close)
        self._compiling: dict[Hashable, Request] = {}
        """Requests reach the scheduler only once their grammars have a first mask."""
        self._rows: dict[Hashable, Rows] = {}
        self._stopwatch = Stopwatch()
        self._ahead: _InFlight | None = None

    @property
    def busy(self) -> bool:
        """Whether some request's closing event has yet to be returned."""
        return bool(self._rows)

    def submit(self, key: Hashable, request: Request) -> None:
        """Queue a request, or raise `InputError`. A key is free once its request has ended."""
        self.scheduler.rules.check(request)
        if self.is_open(key):
            raise InputError(f"request {key} has not ended yet")
        rows = Rows(request, self.grammars)
        self._forget(key)
        self._rows[key] = rows
        if rows.masks:
            self._compiling[key] = request
        else:
            self.scheduler.submit(key, request)

    def is_open(self, key: Hashable) -> bool:
        return key in self._compiling or self.scheduler.is_open(key)

    def cancel(self, key: Hashable) -> None:
        if key in self._compiling:
            self.scheduler.submit(key, self._compiling.pop(key))
        self.scheduler.end(key, "cancel")
        self._review_ahead()

    def step(self) -> list[tuple[Hashable, Event]]:
        """Run one pass, unless there is news to hand over first."""
        scheduler = self.scheduler
        self._heed_grammars()
        if self._ahead is None:
            self.transfers.collect()
            if scheduler.waiting:
                scheduler.admit()
        if not scheduler.events:
            self._advance()
        if self._ahead is None or not scheduler.cache.moves:
            self.transfers.start()  # now, since this may be the last step for a long time
        return self.take_events()

    def take_events(self) -> list[tuple[Hashable, Event]]:
        scheduler = self.scheduler
        while scheduler.log:
            log.warning(scheduler.log.pop(0))
        events = [(key, self._stopwatch.stamp(key, event)) for key, event in scheduler.events]
        scheduler.events.clear()
        for key, event in events:
            if isinstance(event, Done | Failed) and not self.is_open(key):
                self._forget(key)
        return events

    def close(self) -> None:
        self._discard_ahead()
        self.grammars.close()
        self.transfers.close()
        self.model.close()
        for proposer in self.proposers:
            proposer.close()

    def _advance(self) -> None:
        flight, self._ahead = self._ahead, None
        parts = self._resume(flight) if flight else self._plan([])
        if not parts:
            if flight:
                flight.forward.discard()
            self._idle()
            return
        try:
            flight = flight or self._begin(parts)
            outcomes = self._run(flight, parts)
        except OutOfMemoryError as error:
            self._discard_ahead()
            if self.transfers.is_saving:
                self.transfers.wait(_IDLE_SECONDS)
            else:
                self.scheduler.out_of_memory(parts, _with_advice(error))
        else:
            self._commit(flight, parts, outcomes)

    def _plan(self, in_flight: list[Part]) -> list[Part]:
        parts = self.scheduler.plan(in_flight)
        if not in_flight:
            self.transfers.start()  # first, since a head drafts from the state in the slots
        for proposer in self.proposers:
            if proposer.looks_ahead or not in_flight:
                parts = self._with_masks(proposer.draft(parts, self._rows))
        parts = [part for part in parts if part.known or part.guessed]
        # llama.cpp runs slots in their order, and would have to copy their logits into any other.
        return parts if self.model.page_bytes else sorted(parts, key=_windows_first_by_slot)

    def _plan_followers(self, in_flight: list[Part]) -> list[Part]:
        """A look-ahead whose windows await their picks, unless it would cost them drafts."""
        parts = self.scheduler.plan(in_flight, guesses=False)
        if any(proposer.may_draft(parts) for proposer in self.proposers):
            return []
        awaiting = [part for part in parts if part.awaits_pick]
        others = self._with_masks([part for part in parts if not part.awaits_pick])
        return awaiting + others

    def _resume(self, ahead: _InFlight) -> list[Part]:
        """Masks that follow a pick are computed only now, while the forward pass runs."""
        parts = self.scheduler.resume(ahead.parts)
        return self._with_masks(parts, _MOST_GRACE_SECONDS) if self.runs_ahead else parts

    def _with_masks(self, parts: list[Part], each: float = _MASK_GRACE_SECONDS) -> list[Part]:
        """A part whose masks are late sits this pass out, and they are computed beside it."""
        pairs = [(part, self._rows[part.sequence.key]) for part in parts]
        if asked := [rows.masks for part, rows in pairs if rows.masks and rows.ask_masks(part)]:
            grace = min(each * len(asked), _MOST_GRACE_SECONDS)
            self.grammars.wait(asked, grace, for_all=True)
        return [part for part, rows in pairs if rows.has_masks(part)]

    def _idle(self) -> None:
        """Nothing can run: wait a little for what is being done in the background."""
        all_masks = [rows.masks for rows in self._rows.values() if rows.masks]
        if late := [masks for masks in all_masks if masks.asked is not None]:
            self.grammars.wait(late, _IDLE_SECONDS, for_all=False)
        else:
            self.transfers.wait(_IDLE_SECONDS)

    def _heed_grammars(self) -> None:
        """Queue the requests whose grammars have compiled, and end those whose grammars failed."""
        for key, rows in self._rows.items():
            if rows.masks and rows.masks.asked is None:
                if key in self._compiling:
                    self.scheduler.submit(key, self._compiling.pop(key))
                if rows.masks.failure:
                    self.scheduler.end(key, rows.masks.failure)
                    self._review_ahead()

    def _forget(self, key: Hashable) -> None:
        if (rows := self._rows.pop(key, None)) and rows.masks:
            rows.masks.close()

    def _begin(self, parts: list[Part]) -> _InFlight:
        certain = not (self._pipelined or self.runs_ahead)
        feeds = [
            Feed(
                slot.index, each.tokens, len(each.drafts) + 1, slot.pages, certain, each.awaits_pick
            )
            for each in parts
            for slot in [each.sequence.slot]
        ]
        begin = self._begin_whole if self.runs_ahead and self._begin_whole else self.model.begin
        return _InFlight(parts, begin(feeds))

    def _run(self, flight: _InFlight, parts: list[Part]) -> list[Outcome]:
        """Finish a pass, of which `parts` go on, with the next one begun beside it. Wait once."""
        rows, is_intact = self._rows, len(parts) == len(flight.parts)
        windows = {part: rows[part.sequence.key].window(part) for part in parts}
        in_order = [windows.get(part) or unused_window(part) for part in flight.parts]
        # A last stage on the CPU holds this thread, so the first stage needs its work beforehand.
        holds_thread = self._pipelined and self.model.device == "cpu"
        if holds_thread and is_intact:
            self._begin_ahead(parts)
        if self.runs_ahead:
            flight.forward.finish(partial(self._sample, in_order))
        else:
            self.picker.load(in_order)
            flight.forward.finish(self.picker.launch, capturable=self.picker.capturable)
        if (self.runs_ahead or self._pipelined) and is_intact and not holds_thread:
            self._begin_ahead(parts)
        if self.runs_ahead and self.scheduler.rules.config.spec > 1:
            for part, proposer in product((p for p in parts if not p.replies), self.proposers):
                proposer.prepare(part.sequence)
        verdicts = zip(flight.parts, self.picker.collect(), strict=True)
        return [rows[part.sequence.key].outcome(each) for part, each in verdicts if part in windows]

    def _sample(self, windows: list[Window], logits: Array, stream: int | None) -> None:
        """Behind a forward pass that is queued already, and before the next one."""
        self.picker.load(windows, stream)
        self.picker.launch(logits, stream)
        self.picker.mark()

    def _commit(self, flight: _InFlight, parts: list[Part], outcomes: list[Outcome]) -> None:
        fires, undos = self.scheduler.fires, self.scheduler.undos
        kept = dict(zip(parts, self.scheduler.commit(parts, outcomes), strict=True))
        self._review_ahead()
        flight.forward.commit([kept.get(part, 0) for part in flight.parts])
        for proposer in self.proposers if self.scheduler.fires > fires else ():
            proposer.wipe()
        for part in parts if self.scheduler.undos > undos else ():
            self._rows[part.sequence.key].cut_back(part.sequence.tokens)
            for proposer in self.proposers:
                proposer.cut_back(part.sequence)

    def _begin_ahead(self, in_flight: list[Part]) -> None:
        plan = self._plan_followers if self.runs_ahead else self._plan
        try:
            parts = [] if self.transfers.has_news else plan(in_flight)
            self._ahead = self._begin(parts) if parts else None
        except OutOfMemoryError:
            self._ahead = None  # it may fit when it runs alone

    def _review_ahead(self) -> None:
        if self._ahead and not self.scheduler.holds(self._ahead.parts):
            self._discard_ahead()

    def _discard_ahead(self) -> None:
        if self._ahead:
            self._ahead.forward.discard()
            self._ahead = None


def _windows_first_by_slot(part: Part) -> tuple[bool, int]:
    return len(part.tokens) > len(part.drafts) + 1, part.sequence.slot.index


def _with_advice(error: Exception) -> OutOfMemoryError:
    why = str(error) or "out of memory"
    return OutOfMemoryError(why if "--context" in why else f"{why}; {_MEMORY_ADVICE}")
