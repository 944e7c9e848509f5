"""What goes into one forward pass: a part for each running request that can advance."""

from collections import abc
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strata.core.request import Token
from strata.core.sequence import Rules, Sequence, State

_OLDEST_SHARE = 4  # the oldest prompt gets at least 1 in this of a pass's prefill


@dataclass(eq=False, slots=True)
class Part:
    """One slot's share of a pass: `known + guessed`, fed from position `start` on.

    In a prefill chunk all tokens are known. A window is the last token and guessed drafts. A
    look-ahead window begins while the one before is still in flight, so its first token is not
    known yet. Either that too is a guess, and `known` is empty, or it `awaits_pick`.
    """

    sequence: Sequence
    start: int
    known: list[int]
    guessed: list[int] = field(default_factory=list)
    """Until the pass begins, a proposer may put up to `room` tokens here."""
    room: int = 0
    assumed: abc.Sequence[int] = ()
    """For a look-ahead: the drafts in flight, between the sequence's tokens and `guessed`."""
    awaits_pick: bool = False
    """The model takes the pick of the window in flight from the device. Until `Scheduler.resume`,
    `known` only holds its place."""
    replies: bool = True
    """False for a chunk before the prompt's last, whose row is checked but picks nothing."""
    speedup: float = 1.0
    """What the proposer of `guessed` expects of them, against a window with no drafts."""
    probabilities: Any = None
    """Set by the engine: what a draft model drew `guessed` from, under the probability rule."""

    @property
    def tokens(self) -> list[int]:
        return self.known + self.guessed

    @property
    def drafts(self) -> list[int]:
        return self.guessed if self.known else self.guessed[1:]

    def trim(self, allowed: int) -> None:
        """Its grammar allows so many of `assumed + guessed`. Save the others' rows."""
        # The probability rule must reject a draft itself, or the next pick would be biased.
        if self.probabilities is None:
            del self.guessed[max(allowed - len(self.assumed), 0) :]

    @property
    def position(self) -> int:
        """Of the token that the first row picks."""
        return self.start + (len(self.known) or 1)

    @property
    def end(self) -> int:
        return self.start + len(self.known) + len(self.guessed)


class Outcome(NamedTuple):
    """The kernels' verdict on a part: the accepted drafts, then one more pick."""

    tokens: abc.Sequence[Token]
    nonfinite_row: int | None = None
    empty: str | None = None
    """Why the row after `tokens` had no token left, if it had none."""


def plan_parts(
    sequences: Iterable[Sequence],
    in_flight: abc.Sequence[Part],
    rules: Rules,
    budget: int,
    guesses: bool,
) -> list[Part]:
    """Every window, and then `budget` tokens of prefill. The sequences come oldest first."""
    flying = {part.sequence: part for part in in_flight}
    parts: list[Part] = []
    starts: dict[Sequence, int] = {}
    for sequence in sequences:
        before = flying.get(sequence)
        if before and before.replies:
            parts += (_bet if guesses else _follower)(before, rules)
        elif sequence.state is State.DECODE:
            parts.append(_window(sequence, rules))
        elif sequence.state is State.PREFILL:
            starts[sequence] = before.end if before else len(sequence.slot.tokens)
    return parts + _chunks(starts, budget) if starts else parts


def window_rows(sequence: Sequence, rules: Rules) -> int:
    # A ban is on the very token that a drafter is likely to propose.
    return min(rules.config.spec, sequence.remaining) if sequence.steering.ban is None else 1


def _chunks(starts: dict[Sequence, int], budget: int) -> list[Part]:
    """The shortest prompt goes first, which gives first tokens soonest. The oldest never stops."""
    oldest = next(iter(starts))
    wanted = {sequence: _next_stop(sequence, start) - start for sequence, start in starts.items()}
    counts = dict.fromkeys(starts, 0) | {oldest: min(wanted[oldest], -(-budget // _OLDEST_SHARE))}
    for sequence in sorted(starts, key=lambda each: each.prefill_end - starts[each]):
        left = budget - sum(counts.values())
        counts[sequence] = min(wanted[sequence], counts[sequence] + left)
    return [_chunk(each, starts[each], count) for each, count in counts.items() if count]


def _next_stop(sequence: Sequence, start: int) -> int:
    return min([sequence.prefill_end, *(each for each in sequence.checkpoints if each > start)])


def _chunk(sequence: Sequence, start: int, count: int) -> Part:
    known = sequence.tokens[start : start + count]
    return Part(sequence, start, known, replies=start + count == len(sequence.tokens))


def _window(sequence: Sequence, rules: Rules) -> Part:
    room = window_rows(sequence, rules) - 1
    return Part(sequence, len(sequence.tokens) - 1, sequence.tokens[-1:], room=room)


def _bet(before: Part, rules: Rules) -> list[Part]:
    sequence, assumed = before.sequence, before.drafts
    room = min(rules.config.spec, sequence.remaining - len(assumed) - 1)
    if not rules.looks_ahead or not before.room or room < 1:
        return []
    return [Part(sequence, before.end, [], room=room, assumed=assumed)]


def _follower(before: Part, rules: Rules) -> list[Part]:
    """The window after one without drafts, unless a limit ends the reply first."""
    rows = min(rules.config.spec, before.sequence.remaining - 1)
    return [Part(before.sequence, before.end, [0], room=rows - 1, awaits_pick=True)] if rows else []
