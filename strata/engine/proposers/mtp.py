"""Drafts from the model's own multi-token-prediction head.

The head's state lies with the runner, beside the model's. So it is cached, restored and wiped with
that, and all that is kept here is how well each sequence's drafts have held.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from weakref import WeakKeyDictionary

from strata.core.draft_cost import DraftCost, HitRate
from strata.core.plan import Part
from strata.core.sequence import Sequence
from strata.engine.rows import Rows
from strata.errors import OutOfMemoryError
from strata.models.protocol import Feed, MtpHead

_PRIOR_HIT_RATE = 0.75


@dataclass(slots=True)
class _Record:
    rate: HitRate = field(default_factory=lambda: HitRate(_PRIOR_HIT_RATE))
    line: list[int] = field(default_factory=list)
    """The last drafts, which were for the positions from `start` on."""
    start: int = 0


class MtpProposer:
    looks_ahead = False  # it runs on the model's last stage, from the model's hidden states

    def __init__(self, head: MtpHead, cost: DraftCost) -> None:
        self._head = head
        self._cost = cost
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def draft(self, parts: list[Part], rows: Mapping[Hashable, Rows]) -> list[Part]:
        windows = [part for part in parts if part.room]
        most = self._cost.most_among(len(windows))
        counts = {part: count for part in windows if (count := self._count(part, most))}
        for part, line in zip(counts, self._propose(counts), strict=True):
            record = self._records[part.sequence]
            record.line, record.start = line, part.position
            if line:
                part.guessed = list(line)
            else:  # counted as a miss, so that a head which stays broken is soon left alone
                record.rate.record(False)
        return parts

    def may_draft(self, parts: list[Part]) -> bool:
        windows = [part for part in parts if part.room]
        most = self._cost.most_among(len(windows))
        return any(self._count(part, most) for part in windows)

    def prepare(self, sequence: Sequence) -> None:
        """The head reads the prompt with the model."""

    def cut_back(self, sequence: Sequence) -> None:
        if record := self._records.get(sequence):
            record.line = []

    def wipe(self) -> None:
        """The head's state goes with the slots'."""

    def close(self) -> None:
        """The head goes with the model."""

    def _count(self, part: Part, most: int) -> int:
        """How many drafts pay best; none if those that the part has promise more."""
        record = self._records.setdefault(part.sequence, _Record())
        if record.line and (came := part.sequence.tokens[record.start :]):
            record.rate.score(record.line, came)
            record.line = []
        count, speedup = self._cost.best(repeat(record.rate.value, min(part.room, most)))
        if speedup > part.speedup:
            return count
        record.rate.rest()
        return 0

    def _propose(self, counts: Mapping[Part, int]) -> list[list[int]]:
        slots = [(part.sequence.slot, part.known) for part in counts]
        feeds = [Feed(slot.index, known, 1, slot.pages) for slot, known in slots]
        try:
            return self._head.propose(feeds, list(counts.values())) if feeds else []
        except OutOfMemoryError:
            return [[] for _ in feeds]
