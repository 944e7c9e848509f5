"""The state machine that decides everything about decoding, with no arrays, clock or I/O.

A request waits for a slot, reads its prompt chunk by chunk, and then runs window by window:

    waiting --admit--> reading --last chunk--> replying --stop, limit or loop--> ended
       any of them --cancel, failure or (with a slot) fire--> ended

Its driver repeats four steps: carry out `cache.moves`, run the parts that `plan` gives, hand their
outcomes to `commit`, and pass on `events` and `log`. Serial decoding is one slot and plain decoding
is no drafts, so the guard and the loop breaker below cover every path.

Every pass is checked, a prompt's chunks too. So whatever a slot holds may enter the cache.
"""

from collections.abc import Hashable, Sequence

from strata.core.cache import PromptCache
from strata.core.job import Job, Rules
from strata.core.plan import Outcome, Part, plan_parts
from strata.core.request import Cause, Done, Event, Failed, Progress, Request, Reused
from strata.errors import InputError, StrataError


class Machine:
    def __init__(self, rules: Rules, cache: PromptCache) -> None:
        self.rules = rules
        self.cache = cache
        self.waiting: dict[Hashable, Request] = {}
        self.running: dict[Hashable, Job] = {}
        self.events: list[tuple[Hashable, Event]] = []
        self.log = cache.log
        self.fires = 0
        self._checked_windows = 0

    def submit(self, key: Hashable, request: Request) -> None:
        """Queue a request that has passed `Rules.check`."""
        if self.is_open(key):
            raise InputError(f"request {key} has not ended yet")
        self.waiting[key] = request
        if not request.max_new:
            self.end(key, "max_tokens")

    def is_open(self, key: Hashable) -> bool:
        return key in self.waiting or key in self.running

    def end(self, key: Hashable, why: Cause | StrataError) -> None:
        """Close a request, if it is still open. Its slot must be in no pass."""
        if request := self.waiting.pop(key, None):
            length = len(request.tokens)
            closing = Done(cause=why, prompt_tokens=length) if isinstance(why, str) else Failed(why)
            self.events.append((key, closing))
        elif job := self.running.pop(key, None):
            kept = self.cache.release(job.slot)
            self.events.append((key, job.done(why, kept) if isinstance(why, str) else Failed(why)))
            self._log_loops(job, fired=why == "nonfinite")

    def fail(self, job: Job, error: StrataError) -> None:
        """Close a running request and give up its state."""
        self.cache.disown(job.slot)
        self.end(job.key, error)

    def admit(self) -> None:
        """Give slots to waiting requests. No pass may be open, since state will move."""
        while (key := self._next_admission()) is not None:
            request = self.waiting.pop(key)
            checkpoints = self.cache.checkpoints(request.tokens, self.rules.stop_tokens)
            slot = self.cache.claim(request.tokens, request.prompt_length)
            self.running[key] = Job(key, request, slot, checkpoints, self.rules)
            self.events.append((key, Reused(len(slot.tokens))))

    def plan(self, in_flight: Sequence[Part] = ()) -> list[Part]:
        """The next pass. It may be planned while one is in flight: then see `holds`."""
        if in_flight and self._state_must_move(in_flight):
            return []
        return plan_parts(self.running.values(), in_flight, self.rules)

    def commit(self, parts: Sequence[Part], outcomes: Sequence[Outcome]) -> list[int]:
        """Turn a pass's outcomes into events. Returns how many of each part's tokens to keep."""
        # Fires come first, so that a neighbour which ends in this same window is not kept.
        fired = self._guard(parts, outcomes)
        return [
            part.position - part.start if part in fired else self._advance(part, outcome)
            for part, outcome in zip(parts, outcomes, strict=True)
        ]

    def holds(self, ahead: Sequence[Part], committed: Sequence[Part]) -> bool:
        """Whether a pass that was planned ahead may go on, now that the one before is committed."""
        if self.cache.moves or any(len(part.job.slot.tokens) != part.end for part in committed):
            return False
        return all(part.job.slot.busy and (part.known or _is_won(part)) for part in ahead)

    def _guard(self, parts: Sequence[Part], outcomes: Sequence[Outcome]) -> list[Part]:
        """End each part that has a flagged row, and drop all that the cache holds."""
        self._checked_windows += 1
        settings = self.rules.settings
        rows = [outcome.nonfinite_row for outcome in outcomes]
        if settings.nan_guard and self._checked_windows in settings.nan_inject:
            rows[0] = 0
        fired = {part: row for part, row in zip(parts, rows, strict=True) if row is not None}
        if fired:
            self.fires += 1
            self.cache.drop_all()
        for part, row in fired.items():
            self.log.append(_fire_line(parts, part, row))
            self.end(part.job.key, "nonfinite")
        return list(fired)

    def _advance(self, part: Part, outcome: Outcome) -> int:
        job, kept = part.job, part.position - part.start
        job.slot.tokens += part.tokens[:kept]
        if not job.generated:
            self._read(job)
        if not part.replies:
            return kept
        before = len(job.tokens)
        why = self._emit(job, outcome)
        accepted = job.tokens[before:-1]  # the last token is fed by the next window
        job.slot.tokens += accepted
        job.drafted += len(part.drafts)
        job.accepted += len(accepted)
        if why:
            self.end(job.key, why)
        return kept + len(accepted)

    def _read(self, job: Job) -> None:
        """A chunk of the prompt is in the slot."""
        if job.request.progress:
            self.events.append((job.key, Progress(len(job.slot.tokens), len(job.tokens))))
        if len(job.slot.tokens) in job.checkpoints:
            self.cache.save(job.slot)
        self.running[job.key] = self.running.pop(job.key)  # prompts take turns

    def _emit(self, job: Job, outcome: Outcome) -> Cause | StrataError | None:
        """Send a window's tokens. Returns why the request ends, if it does."""
        job.windows += 1
        for token in outcome.tokens:
            self.events.append((job.key, token))
            if cause := job.add(token.id):
                return cause
            if job.ban is not None:
                return None  # only a first row gets the ban, so this position must open a window
        return InputError(f"no token left: {outcome.empty}") if outcome.empty else None

    def _log_loops(self, job: Job, fired: bool) -> None:
        """One line a request: a reply that is about to be resumed leaves it to its second half."""
        resumes = fired and self.rules.settings.nan_resume and job.request.reply_from is None
        if job.breaker and job.breaker.loops and not resumes:
            self.log.append(
                f"loop break: {job.breaker.loops} loops broken, "
                f"{job.banned_windows} windows with a banned copy token"
            )

    def _state_must_move(self, in_flight: Sequence[Part]) -> bool:
        at_checkpoint = any(part.end in part.job.checkpoints for part in in_flight)
        return at_checkpoint or self._next_admission() is not None

    def _next_admission(self) -> Hashable | None:
        if not self.cache.idle:
            return None
        ready = (
            key for key, request in self.waiting.items() if not self._gains_by_waiting(request)
        )
        return next(ready, None)

    def _gains_by_waiting(self, request: Request) -> bool:
        """Whether another slot is in the middle of reading a long start of this very prompt."""
        return any(
            self.cache.is_coming(request.tokens, job.slot, job.tokens) >= self.rules.chunk
            for job in self.running.values()
            if not job.generated
        )


def _is_won(bet: Part) -> bool:
    return bet.job.ban is None and bet.job.tokens[bet.start :] == bet.guessed[:1]


def _fire_line(parts: Sequence[Part], part: Part, row: int) -> str:
    rows_before = sum(len(other.drafts) + 1 for other in parts[: parts.index(part)])
    where = f"row {rows_before + row}, {_kind(parts, part)} window"
    return f"non-finite logits at position {part.position + row} ({where})"


def _kind(parts: Sequence[Part], part: Part) -> str:
    if len(parts) > 1:
        return "batch"
    if not part.job.generated:
        return "prompt"
    if not part.known:
        return "pipelined"
    return "verify" if part.drafts else "decode"
