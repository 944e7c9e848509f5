"""What the step loop asks of a source of drafts."""

from collections.abc import Hashable, Mapping
from typing import Protocol

from strata.core.plan import Part
from strata.core.sequence import Sequence
from strata.engine.rows import Rows


class Proposer(Protocol):
    """Proposers take turns on each pass, the cheapest first. A later one may replace a guess."""

    looks_ahead: bool
    """Whether it can draft while a pass of the model is open."""

    def draft(self, parts: list[Part], rows: Mapping[Hashable, Rows]) -> list[Part]:
        """Set `guessed` where drafts are likely to pay. Returns the parts that are to run now."""

    def may_draft(self, parts: list[Part]) -> bool:
        """Whether it might draft for a look-ahead, if it knew the picks that the windows await.

        Drafts gain more than looking ahead does, so the pass is then planned in its turn.
        """

    def prepare(self, sequence: Sequence) -> None:
        """The device is busy with an early chunk of its prompt, so the host has time to spare."""

    def cut_back(self, sequence: Sequence) -> None:
        """The sequence has lost its last tokens."""

    def wipe(self) -> None:
        """The guard has fired: drop all state that may hold NaN."""

    def close(self) -> None: ...
