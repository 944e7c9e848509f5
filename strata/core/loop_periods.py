"""Finds the exact loop at the end of a growing list of tokens."""

from heapq import heapreplace

GRAM = 8
_ID_BITS = 32
_GRAM_MASK = (1 << GRAM * _ID_BITS) - 1


class CopyTable:
    """Maps each 8-gram to the token that followed it last."""

    def __init__(self) -> None:
        self.next: int | None = None
        """The token that would continue a copy."""
        self.copied = 0
        """No longer stretch at the end has been seen before."""
        self._followers: dict[int, int] = {}
        self._gram = 0

    def push(self, token: int) -> None:
        self._followers[self._gram] = token
        # Ids count from 1 here, so that the short grams of a reply's start match nothing.
        self._gram = (self._gram << _ID_BITS | token + 1) & _GRAM_MASK
        self.next = self._followers.get(self._gram)
        self.copied = GRAM - 1 if self.next is None else self.copied + 1


class Periods:
    """Says whether, for some period p, the last max(2p, `min_run`) tokens equal those p before.

    Counting a run for every period would take hundreds of steps a token. But a period whose run
    is short cannot qualify until it has grown long, so each sleeps in a heap until then.
    """

    def __init__(self, tokens: list[int], longest: int, min_run: int) -> None:
        self._tokens = tokens
        self._longest = longest
        self._min_run = min_run
        self._asleep: list[tuple[int, int]] = []
        self._period = 0

    def find(self, copied: int) -> int:
        """A period that qualifies, or 0. Call it after each token, with a bound on every run."""
        tokens = self._tokens
        if not self._period or tokens[-1] != tokens[-1 - self._period]:
            self._period = self._wake() if copied >= self._min_run else 0
        return self._period

    def _wake(self) -> int:
        if not self._asleep:
            self._asleep = [(p + self._needed(p), p) for p in range(1, self._longest + 1)]
        length = len(self._tokens)
        while self._asleep[0][0] <= length:
            period = self._asleep[0][1]
            if not (missing := self._missing(period)):
                return period
            heapreplace(self._asleep, (length + missing, period))
        return 0

    def _needed(self, period: int) -> int:
        return max(2 * period, self._min_run)

    def _missing(self, period: int) -> int:
        """How many tokens the period's run lacks."""
        tokens, needed = self._tokens, self._needed(period)
        for back in range(1, needed + 1):
            if tokens[-back] != tokens[-back - period]:
                return needed - back + 1
        return 0
