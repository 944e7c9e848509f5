"""The scheduler: the state machine that decides all about decoding, with no arrays, clock or I/O.

Each request is a `Sequence`, which goes through these states:

    WAITING --admit--> LOADING --prefix on the device--> PREFILL --last chunk--> DECODE
    LOADING, PREFILL or DECODE --preemption, or a load that failed--> WAITING
    DECODE --a loop undone--> WAITING
    any of them --stop, limit, loop, cancel, failure or non-finite logits--> ENDED

Its driver repeats these steps: hand back the transfers that have ended, `admit`, `plan`, carry out
the cache's moves and start its transfers, run the parts, give their outcomes to `commit`, and pass
on `events` and `log`. Serial decoding is one slot and plain decoding is no drafts, so the guard and
the loop breaker below cover every path.

A pass may be planned and begun while the one before is in flight. Once that is committed, `holds`
says whether this look-ahead is still of use, and `resume` gives the parts of it that go on.

Every pass is checked, a prompt's chunks too. So whatever a slot holds may enter the cache.
"""

from collections import abc
from collections.abc import Hashable
from itertools import count

from strata.core.cache.orders import Forget, Load, Offload, OnDisk, Probe, Seek, Transfer
from strata.core.cache.prefix import PrefixCache
from strata.core.cache.tree import shared_length
from strata.core.plan import Outcome, Part, plan_parts, window_rows
from strata.core.request import Cause, Event, Failed, Held, Progress, Request, Reused
from strata.core.sequence import Rules, Sequence, State
from strata.errors import InputError, StrataError

_SMALLEST_CHUNK = 8  # that a lack of memory leads to


class Scheduler:
    """Admits sequences to slots, plans each forward pass, and commits what the sampler picked."""

    def __init__(self, rules: Rules, cache: PrefixCache) -> None:
        self.rules = rules
        self.cache = cache
        self.waiting: dict[Hashable, Sequence] = {}
        self.running: dict[Hashable, Sequence] = {}
        """Both hold the oldest first."""
        self.events: list[tuple[Hashable, Event]] = []
        self.log = cache.log
        self.fires = self.preemptions = self.undos = 0
        self._arrivals = count()
        self._checked_windows = 0
        self._chunk_limit = rules.chunk
        self._running_limit = len(cache.slots)
        self._forgetting = 0
        self._was_mixed = False
        self._is_full = False
        """Nothing more is admitted until a sequence or a transfer ends."""

    def submit(self, key: Hashable, request: Request) -> None:
        """Queue a request that has passed `Rules.check`."""
        if self.is_open(key):
            raise InputError(f"request {key} has not ended yet")
        self.waiting[key] = Sequence(key, request, self.rules, next(self._arrivals))
        if not request.max_new:
            self.end(key, "max_tokens")
        else:
            self._probe(self.waiting[key])

    def is_open(self, key: Hashable) -> bool:
        return key in self.waiting or key in self.running

    def end(self, key: Hashable, why: Cause | StrataError) -> None:
        """Close a request, if it is still open. If it is in a look-ahead, ask `holds` again."""
        if sequence := self.waiting.pop(key, None) or self.running.pop(key, None):
            kept = sequence.state is not State.WAITING and self.cache.release(sequence.slot)
            sequence.enter(State.ENDED)
            closing = sequence.done(why, kept) if isinstance(why, str) else Failed(why)
            self.events.append((key, closing))
            self._is_full = False
            self._running_limit = min(self._running_limit + 1, len(self.cache.slots))
            self._chunk_limit = min(2 * self._chunk_limit, self.rules.chunk)
            if sequence.has_begun:
                self._log_loops(sequence, fired=why == "nonfinite")

    def fail(self, sequence: Sequence, error: StrataError) -> None:
        """Close a request, and give up the state of its slot."""
        if sequence.key in self.running:
            sequence.slot.tainted = True
        self.end(sequence.key, error)

    def admit(self) -> None:
        """Give slots to waiting sequences, in turn. No pass may be open, since state will move."""
        while sequence := self._next_admission():
            on_disk = sequence.probe.found if sequence.probe else OnDisk()
            # Room for a window of each that runs, or admitting would only lead to preempting.
            margin = len(self.running) * self.cache.capacity.pages_for(self.rules.config.spec)
            slot = self.cache.claim(
                sequence.tokens, sequence.request.prompt_length, on_disk, margin
            )
            if slot is None:
                self._is_full = True
                return
            sequence.slot = slot
            sequence.enter(State.LOADING)
            _move(sequence, self.waiting, self.running)
            if not slot.load:
                self._begin(sequence)

    def transferred(self, transfer: Transfer) -> None:
        """A transfer has ended. No pass may be open."""
        self._is_full = False
        if isinstance(transfer, Probe):
            transfer.ended = True
        elif isinstance(transfer, Forget):
            self._forgetting -= 1
        elif isinstance(transfer, Offload):
            self.cache.tiers.offloaded(transfer)
        elif isinstance(transfer, Load):
            owners = [each for each in self.running.values() if each.slot.load is transfer]
            self.cache.loaded(transfer)
            for sequence in owners:
                (self._requeue if transfer.failed else self._begin)(sequence)

    def plan(self, in_flight: abc.Sequence[Part] = (), *, guesses: bool = True) -> list[Part]:
        """The next pass, or the look-ahead of one that is in flight.

        Its windows begin with `guesses`, for a stage that would be idle otherwise. Or they await
        their picks, on the one device that does all the work: see `_is_predictable`.
        """
        if in_flight and self._state_must_move(in_flight):
            return []
        if not (guesses or all(map(self._is_predictable, in_flight))):
            return []
        decoding = [each for each in self.running.values() if each.state is State.DECODE]
        size, rows = self.cache.capacity.page_tokens, self.rules.config.spec
        growing = [
            each for each in decoding if len(each.tokens) + rows > len(each.slot.pages) * size
        ]
        short = [] if in_flight else [each for each in growing if not self._has_room(each)]
        self.cache.prepare()
        budget = min(self.rules.short_chunk if decoding else self.rules.chunk, self._chunk_limit)
        # A pass of windows alone is so quick that one after each chunk costs a prompt little.
        if decoding and (_is_mixed(in_flight) if in_flight else self._was_mixed):
            budget = 0
        self._was_mixed = False
        # One that has no page to write to sits the pass out.
        ready = [each for each in self.running.values() if each not in short]
        parts = plan_parts(ready, in_flight, self.rules, budget, guesses)
        if not in_flight:
            return parts
        if not guesses and self._would_hold_up_a_newcomer(parts):
            return []
        fitting = [part for part in parts if self._fits(part)]
        return fitting if guesses or len(fitting) == len(parts) else []

    def out_of_memory(self, parts: abc.Sequence[Part], error: StrataError) -> None:
        """A pass found no memory for its work. Ask for less, and fail only what fails alone."""
        prefill = sum(len(part.known) for part in parts if part.sequence.state is State.PREFILL)
        if self.cache.vacate_idle():
            return
        if prefill > _SMALLEST_CHUNK:
            self._chunk_limit = max(prefill // 2, _SMALLEST_CHUNK)
        elif len(self.running) > 1:
            self._preempt()
            self._running_limit = len(self.running)
        else:
            self.fail(parts[0].sequence, error)

    def commit(self, parts: abc.Sequence[Part], outcomes: abc.Sequence[Outcome]) -> list[int]:
        """Turn a pass's outcomes into events. Returns how many of each part's tokens to keep."""
        self._was_mixed = _is_mixed(parts)
        # Fires come first, so that a neighbour which ends in this same window is not kept.
        fired = self._guard(parts, outcomes)
        return [
            part.position - part.start if part in fired else self._advance(part, outcome)
            for part, outcome in zip(parts, outcomes, strict=True)
        ]

    def holds(self, ahead: abc.Sequence[Part]) -> bool:
        """Whether a look-ahead may go on, now that the pass before it is committed.

        A sequence that has left costs the others nothing: emptying its slot can wait for a pass.
        """
        running = list(filter(_is_running, ahead))
        can_wait = all(isinstance(move, Seek) for move in self.cache.moves)
        return bool(running) and can_wait and all(map(_follows, running))

    def resume(self, ahead: abc.Sequence[Part]) -> list[Part]:
        """The parts that go on of a look-ahead that `holds`, now with the picks they awaited."""
        running = list(filter(_is_running, ahead))
        for part in running:
            if part.awaits_pick:
                part.known = part.sequence.tokens[-1:]
        return running

    def _begin(self, sequence: Sequence) -> None:
        """Its slot holds the cached prefix."""
        slot, stops = sequence.slot, self.rules.stop_tokens
        sequence.enter(State.PREFILL)
        sequence.checkpoints |= self.cache.checkpoints(slot, sequence.tokens, stops)
        if not sequence.has_begun:
            sequence.has_begun, sequence.reused = True, len(slot.tokens)
            self.events.append((sequence.key, Reused(sequence.reused)))
        if len(slot.tokens) == sequence.prefill_end:
            sequence.enter(State.DECODE)

    def _probe(self, sequence: Sequence) -> None:
        if self.cache.capacity.has_disk:
            sequence.probe = Probe(tuple(sequence.tokens))
            self.cache.transfers.append(sequence.probe)

    def _has_room(self, sequence: Sequence) -> bool:
        """Get pages for a window: evict, and then preempt."""
        length = len(sequence.tokens) - 1 + window_rows(sequence, self.rules)
        while sequence.state is State.DECODE:
            if self.cache.grow(sequence.slot, length):
                return True
            if self.cache.tiers.leaving or any(load.abandoned for load in self.cache.loads):
                break  # pages are about to be free
            self._preempt()
        return False

    def _fits(self, ahead: Part) -> bool:
        """Nothing is evicted for a look-ahead."""
        length = ahead.start + len(ahead.known) + ahead.room
        return self.cache.grow(ahead.sequence.slot, length, evict=False)

    def _preempt(self) -> None:
        """The youngest sequence loses its slot. Its state is cached like any other."""
        victim = next(reversed(self.running.values()))
        self._requeue(victim)
        self._probe(victim)
        self.preemptions += 1
        self._is_full = bool(self.running)

    def _undo(self, sequence: Sequence) -> None:
        """Drop the held tokens. The cache cuts the state back, as it does for any prefix."""
        self._requeue(sequence)
        self.events.append((sequence.key, sequence.undo()))
        self.undos += 1
        self._is_full = False
        length, capacity = self.cache.page_start(len(sequence.tokens) - 1), self.cache.capacity
        if sequence.probe:  # a new one would let a younger sequence take the slot meanwhile
            del sequence.probe.found.keys[length // capacity.page_tokens :]
        if not capacity.rewinds and self.cache.can_share(length):
            sequence.checkpoints.add(length)  # so that a relapse reads only what follows

    def _requeue(self, sequence: Sequence) -> None:
        self.cache.release(sequence.slot)
        sequence.enter(State.WAITING)
        _move(sequence, self.running, self.waiting)

    def _guard(self, parts: abc.Sequence[Part], outcomes: abc.Sequence[Outcome]) -> list[Part]:
        """End each part that has a flagged row, and drop all that the cache holds."""
        self._checked_windows += 1
        config = self.rules.config
        rows = [outcome.nonfinite_row for outcome in outcomes]
        if config.nan_guard and self._checked_windows in config.nan_inject:
            rows[0] = 0
        fired = {part: row for part, row in zip(parts, rows, strict=True) if row is not None}
        if fired:
            self.fires += 1
            self.cache.drop_all()
            for loading in [each for each in self.running.values() if each.slot.load]:
                self._requeue(loading)
        for part, row in fired.items():
            self.log.append(_fire_line(parts, part, row))
            if self.cache.capacity.has_disk:
                self.cache.transfers.append(Forget(part.sequence.tokens))
                self._forgetting += 1
            self.end(part.sequence.key, "nonfinite")
        return list(fired)

    def _advance(self, part: Part, outcome: Outcome) -> int:
        sequence, kept = part.sequence, part.position - part.start
        self.cache.extend(sequence.slot, part.tokens[:kept])
        if sequence.state is State.PREFILL:
            self._prefilled(sequence)
        if not part.replies:
            return kept
        before = len(sequence.tokens)
        why = self._emit(sequence, outcome)
        accepted = sequence.tokens[before:-1]  # the last token is fed by the next window
        if accepted:
            self.cache.extend(sequence.slot, accepted)
        sequence.drafted += len(part.drafts)
        sequence.accepted += len(accepted)
        if why:
            self.end(sequence.key, why)
        elif sequence.steering.undoes:
            self._undo(sequence)
        return kept + len(accepted)

    def _prefilled(self, sequence: Sequence) -> None:
        """A chunk is in the slot."""
        held = len(sequence.slot.tokens)
        if sequence.request.progress:
            self.events.append((sequence.key, Progress(held, len(sequence.tokens))))
        if held in sequence.checkpoints:
            self.cache.checkpoint(sequence.slot)
        if held == sequence.prefill_end:
            sequence.enter(State.DECODE)

    def _emit(self, sequence: Sequence, outcome: Outcome) -> Cause | StrataError | None:
        """Send a window's tokens, or hold them back. Returns why the request ends, if it does."""
        sequence.windows += 1
        why = _take(sequence, outcome)
        released = sequence.release(ends=why is not None)
        self.events += [(sequence.key, token) for token in released]
        if not released and sequence.unsent:
            self.events.append((sequence.key, Held(len(sequence.unsent))))
        return why

    def _log_loops(self, sequence: Sequence, fired: bool) -> None:
        """One line a request: a reply that is about to be resumed leaves it to its second half."""
        resumes = fired and self.rules.config.nan_resume and sequence.request.reply_from is None
        if sequence.steering.loops and not resumes:
            self.log.append(
                f"loop break: {sequence.steering.loops} loops broken, "
                f"{sequence.steering.banned_windows} windows with a banned copy token"
            )

    def _state_must_move(self, in_flight: abc.Sequence[Part]) -> bool:
        # In this order, since a sequence that waits for a prefix may ask for a checkpoint.
        if self.cache.moves or self._next_admission():
            return True
        return any(part.end in part.sequence.checkpoints for part in in_flight)

    def _is_predictable(self, part: Part) -> bool:
        """Whether all but the pick is known of what follows. A wasted pass costs a whole window.

        That also holds back the look-ahead of a prompt's last chunk, whose token somebody awaits.
        """
        if part.sequence.state is State.PREFILL:
            return part.end < part.sequence.prefill_end
        return self.rules.looks_ahead and not part.drafts

    def _would_hold_up_a_newcomer(self, ahead: abc.Sequence[Part]) -> bool:
        """A pass that is queued cannot be called back. A long one gains least by it, too."""
        prefill = sum(len(part.known) for part in ahead if part.sequence.state is State.PREFILL)
        return prefill > self.rules.short_chunk and len(self.running) < self._running_limit

    def _next_admission(self) -> Sequence | None:
        if len(self.running) >= self._running_limit or self._forgetting:
            return None
        if self._is_full and (self.running or self._is_copying):
            return None
        ready = (each for each in self.waiting.values() if not each.probe or each.probe.ended)
        return next((each for each in ready if not self._gains_by_waiting(each)), None)

    @property
    def _is_copying(self) -> bool:
        return bool(self.cache.tiers.leaving or self.cache.loads)

    def _gains_by_waiting(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to offer a long prefix of this one."""
        if sequence.leader and _coming(*sequence.leader) > 0:
            return True  # so the prompts are compared once, and not in every step
        sequence.leader = None
        for other in self.running.values():
            if _coming(other, len(sequence.tokens)) < self.rules.short_chunk:
                continue
            shared = min(shared_length(sequence.tokens, other.tokens), len(sequence.tokens) - 1)
            length = self.cache.page_start(shared)
            if _coming(other, length) >= self.rules.short_chunk and self.cache.can_share(length):
                sequence.leader = other, length
                if not self.cache.capacity.rewinds:
                    other.checkpoints.add(length)
                return True
        return False


def _is_mixed(parts: abc.Sequence[Part]) -> bool:
    """Whether windows wait for a chunk."""
    return {State.PREFILL, State.DECODE} <= {part.sequence.state for part in parts}


def _take(sequence: Sequence, outcome: Outcome) -> Cause | StrataError | None:
    for token in outcome.tokens:
        if cause := sequence.add(token):
            return cause
        # Only a first row gets the ban, so its position must open a window.
        if sequence.steering.ban is not None or sequence.steering.undoes:
            return None
    return InputError(f"no token left: {outcome.empty}") if outcome.empty else None


def _coming(leader: Sequence, length: int) -> int:
    """How many of its first `length` tokens a sequence has yet to get, and can then lend."""
    if leader.state not in (State.LOADING, State.PREFILL) or leader.slot.tainted:
        return 0
    return length if leader.slot.load else length - len(leader.slot.tokens)


def _move(
    sequence: Sequence, source: dict[Hashable, Sequence], target: dict[Hashable, Sequence]
) -> None:
    """From one queue to its place by age in the other."""
    target[sequence.key] = source.pop(sequence.key)
    for younger in [each for each in target.values() if each.arrival > sequence.arrival]:
        target[younger.key] = target.pop(younger.key)


def _is_running(part: Part) -> bool:
    """Nothing is admitted while a pass is open, so one that has left has not come back."""
    return part.sequence.state in (State.PREFILL, State.DECODE)


def _follows(ahead: Part) -> bool:
    """Whether it starts where its slot has come to, and with the right token."""
    if len(ahead.sequence.slot.tokens) != ahead.start:
        return False
    return bool(ahead.known) or (
        ahead.sequence.steering.ban is None
        and ahead.sequence.tokens[ahead.start :] == ahead.guessed[:1]
    )


def _fire_line(parts: abc.Sequence[Part], part: Part, row: int) -> str:
    rows_before = sum(len(other.drafts) + 1 for other in parts[: parts.index(part)])
    where = f"row {rows_before + row}, {_kind(parts, part)} window"
    return f"non-finite logits at position {part.position + row} ({where})"


def _kind(parts: abc.Sequence[Part], part: Part) -> str:
    if len(parts) > 1:
        return "batch"
    if part.sequence.state is State.PREFILL:
        return "prompt"
    if not part.known:
        return "pipelined"
    return "verify" if part.drafts else "decode"
