"""What goes into one forward pass: a part for each running request that can advance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strata.core.job import Job, Rules
from strata.core.request import Token


@dataclass(eq=False, slots=True)
class Part:
    """One slot's share of a pass: `known + guessed`, fed from position `start` on.

    A chunk of a prompt is all known. A window is the last token and guessed drafts. A bet has
    nothing known: its first guess is the pick that the window in flight has yet to make.
    """

    job: Job
    start: int
    known: list[int]
    guessed: list[int] = field(default_factory=list)
    """Until the pass begins, any drafter may put up to `room` tokens here."""
    room: int = 0
    assumed: Sequence[int] = ()
    """For a bet: the drafts in flight, which lie between the job's tokens and `guessed`."""
    replies: bool = True
    """False for a chunk before the prompt's last, whose row is checked but picks nothing."""
    probabilities: Any = None
    """The engine's own: what a draft model drew `guessed` from, under the probability rule."""

    @property
    def tokens(self) -> list[int]:
        return self.known + self.guessed

    @property
    def drafts(self) -> list[int]:
        return self.guessed if self.known else self.guessed[1:]

    @property
    def position(self) -> int:
        """Of the token that the first row picks."""
        return self.start + (len(self.known) or 1)

    @property
    def end(self) -> int:
        return self.start + len(self.known) + len(self.guessed)


class Outcome(NamedTuple):
    """The kernels' verdict on a part: the accepted drafts, then one more pick."""

    tokens: Sequence[Token]
    nonfinite_row: int | None = None
    empty: str | None = None
    """Why the row after `tokens` had no token left, if it had none."""


def plan_parts(jobs: Iterable[Job], in_flight: Sequence[Part], rules: Rules) -> list[Part]:
    """Every window, and as many chunks as fit the length of one: the first jobs go first."""
    flying = {part.job: part for part in in_flight}
    parts, allowance = [], rules.chunk
    for job in jobs:
        before = flying.get(job)
        if before and before.replies:
            parts += _bet(before, rules)
        elif job.generated:
            parts.append(_window(job, rules))
        else:
            chunk = _chunk(job, before.end if before else len(job.slot.tokens), rules)
            if len(chunk.known) <= allowance:
                allowance -= len(chunk.known)
                parts.append(chunk)
    return parts


def _chunk(job: Job, start: int, rules: Rules) -> Part:
    stops = (length for length in job.checkpoints if length > start)
    end = min(start + rules.chunk, len(job.tokens), *stops)
    return Part(job, start, job.tokens[start:end], replies=end == len(job.tokens))


def _window(job: Job, rules: Rules) -> Part:
    # A ban is on the very token that a drafter is likely to propose.
    room = min(rules.settings.spec, job.remaining) - 1 if job.ban is None else 0
    return Part(job, len(job.tokens) - 1, job.tokens[-1:], job.guess(room) if room else [], room)


def _bet(before: Part, rules: Rules) -> list[Part]:
    job, assumed = before.job, before.drafts
    room = min(rules.settings.spec, job.remaining - len(assumed) - 1)
    if not rules.bets or not before.room or room < 1:
        return []
    line = job.guess(len(assumed) + room)
    guessed = line[len(assumed) :] if line[: len(assumed)] == assumed else []
    return [Part(job, before.end, [], guessed, room, assumed)]
