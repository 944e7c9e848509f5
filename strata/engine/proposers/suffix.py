"""Drafts from the conversation itself: what followed its last tokens when they came before."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import count, islice
from weakref import WeakKeyDictionary

from strata.core.draft_cost import DraftCost, HitRate
from strata.core.plan import Part
from strata.core.sequence import Sequence
from strata.engine.rows import Rows

_SHORT, _LONG = 3, 8


class SuffixProposer:
    looks_ahead = True

    def __init__(self, cost: DraftCost) -> None:
        self._cost = cost
        self._indexes: WeakKeyDictionary[Sequence, SuffixIndex] = WeakKeyDictionary()

    def draft(self, parts: list[Part], rows: Mapping[Hashable, Rows]) -> list[Part]:
        for part in parts:
            if part.room:
                assumed = len(part.assumed)
                line, speedup = self._index(part.sequence).propose(assumed + part.room)
                if not assumed or line[:assumed] == part.assumed:
                    part.guessed, part.speedup = line[assumed:], speedup
        return parts

    def may_draft(self, parts: list[Part]) -> bool:
        return any(self._index(part.sequence).may_match for part in parts if part.room)

    def prepare(self, sequence: Sequence) -> None:
        self._index(sequence)

    def cut_back(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def wipe(self) -> None:
        """It holds tokens alone."""

    def close(self) -> None:
        self._indexes.clear()

    def _index(self, sequence: Sequence) -> "SuffixIndex":
        """It is built late, so that the first token does not wait for it."""
        if (index := self._indexes.get(sequence)) is None:
            index = self._indexes[sequence] = SuffixIndex(sequence.tokens, self._cost)
        for token in sequence.tokens[len(index) :]:
            index.push(token)
        return index


class SuffixIndex:
    """Follows an earlier occurrence for as long as it holds, and then looks for another.

    It scores its guess at every token, drafted or not, so it learns for free when drafts pay.
    """

    def __init__(self, tokens: Iterable[int], cost: DraftCost) -> None:
        self._tokens = list(tokens)
        self._cost = cost
        # Keys are hashes, which are small; a collision only costs a wrong draft.
        self._next_index = {length: _index(self._tokens, length) for length in (_SHORT, _LONG)}
        self._pairs = set(_index(self._tokens, _SHORT - 1))
        self.may_match = False
        """Whether there is a match, or the next token could make one."""
        self._short_rate, self._long_rate = HitRate(0.3), HitRate(0.8)
        self._source = self._matched = 0
        self._look_up()

    def __len__(self) -> int:
        return len(self._tokens)

    def push(self, token: int) -> None:
        if self._matched:
            hit = self._tokens[self._source] == token
            self._rate(self._matched).record(hit)
            self._source += 1
            self._matched = self._matched + 1 if hit else 0
        self._tokens.append(token)
        self._look_up()

    def propose(self, limit: int) -> tuple[list[int], float]:
        """As many of the next `limit` tokens as are likely to pay, and the speed-up expected."""
        if not self._matched:
            return [], 1.0
        chances = (self._rate(self._matched + step).value for step in range(limit))
        period = len(self._tokens) - self._source  # a copy may run on into itself
        steps, speedup = self._cost.best(chances)
        return [self._tokens[self._source + step % period] for step in range(steps)], speedup

    def _look_up(self) -> None:
        """Enter the last tokens in the tables, and switch to a longer match if they hold one."""
        end = len(self._tokens)
        for length, next_index in self._next_index.items():
            key = hash(tuple(self._tokens[-length:]))
            if self._matched < length and key in next_index:
                self._source, self._matched = next_index[key], length
            next_index[key] = end
        pair = hash(tuple(self._tokens[1 - _SHORT :]))
        self.may_match = pair in self._pairs
        self._pairs.add(pair)

    def _rate(self, matched: int) -> HitRate:
        return self._long_rate if matched >= _LONG else self._short_rate


def _index(tokens: list[int], length: int) -> dict[int, int]:
    """Where each run of `length` tokens last ended, leaving out the run at the very end."""
    runs = zip(*(islice(tokens, start, len(tokens) - 1) for start in range(length)), strict=False)
    return dict(zip(map(hash, runs), count(length)))
