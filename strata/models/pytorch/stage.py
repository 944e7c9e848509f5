"""Consecutive layers on one device. The first stage also embeds; the last holds the head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from strata.config import MAX_WINDOW_ROWS
from strata.models.protocol import Launch
from strata.models.pytorch.batch import FINAL_STATES, Batch, Columns, Mark, Span, segments_of
from strata.models.pytorch.mtp import Mtp
from strata.models.pytorch.platform import Handoff, open_stream
from strata.models.pytorch.site import Site
from strata.models.pytorch.state.kv import KvStore


class Work(NamedTuple):
    """What every stage needs to know of a pass."""

    spans: Sequence[Span]
    table: Tensor
    tokens: int
    rows: int
    padded: int | None
    """The size of the graph that fits this pass, if one does."""
    awaited: Sequence[tuple[int, Tensor]] = ()
    """Runs of tokens that the pass before is still to pick: where each starts, and its picks."""

    def take_picks(self, inputs: list[Tensor]) -> None:
        """Into the table on the device. A row without a pick has -1, which no embedding takes."""
        for first, picks in self.awaited:
            torch.clamp(picks, min=0, out=inputs[0][0, first : first + len(picks)])


class EndOfStage(Exception):
    """Leaves transformers' forward pass, with the input of the next stage's first layer."""


@dataclass
class Stage:
    site: Site
    model: nn.Module
    layers: range
    captures: bool = False
    fused: Sequence[str] = ()
    """The operators that are not the plain ones."""
    mtp: Mtp | None = None
    """Only on the last stage. Its state comes last, in pages and in snapshots."""

    def __post_init__(self) -> None:
        self.stream = open_stream(self.site.device)

    @property
    def stores(self) -> list[KvStore]:
        return [*self.site.stores.values(), *([self.mtp.store] if self.mtp else [])]

    def advance(self, work: Work, handoff: Handoff | None, onward: torch.device) -> Handoff:
        """Queue this stage, and the copy of its output to the next one's device."""
        size, captured = self._size(work)

        def step(table: Tensor, hidden: Tensor | None = None) -> Tensor:
            return self._forward(self._batch(work, table, size, 0, hidden))

        with self.stream.entered():
            inputs = self._inputs(work, handoff, size)
            hidden = self.stream.run(step, inputs, size if captured else None)
            return self.stream.send(hidden[: work.tokens], onward)

    def logits(self, work: Work, handoff: Handoff | None, recorded: Launch | None) -> Tensor:
        """Queue the last stage, and a launch that is to be part of its graph.

        They hold until this stage runs again.
        """
        size, captured = self._size(work)
        rows = self.site.slots * MAX_WINDOW_ROWS if captured else work.rows

        def step(table: Tensor, hidden: Tensor | None = None) -> Tensor:
            logits = self._forward(batch := self._batch(work, table, size, rows, hidden))
            if self.mtp:
                self.mtp.follow(batch, batch.shared[FINAL_STATES])
            if recorded:
                recorded(logits, self.stream.handle)
            return logits

        with self.stream.entered():
            inputs, shape = self._inputs(work, handoff, size), (size, recorded)
            return self.stream.run(step, inputs, shape if captured else None, work.take_picks)

    def is_captured(self, work: Work) -> bool:
        return self._size(work)[1]

    def draft(self, steps: Sequence[Work]) -> list[list[int]]:
        """Each step's drafts, after one wait. The steps have one padded size, and one graph."""
        mtp, (size, captured) = self.mtp, self._size(steps[0])
        assert mtp

        def line(tables: Tensor) -> Tensor:
            pairs = zip(steps, tables, strict=True)
            return mtp.draft([self._batch(w, at, self._size(w)[0], 0, None) for w, at in pairs])

        with self.stream.entered():
            mtp.store.follow(span.feed for span in steps[0].spans)
            shape = ("drafts", size, len(steps)) if captured else None
            return self.stream.run(line, [torch.stack([w.table for w in steps])], shape).tolist()

    def state(self, slot: int, mark: Mark) -> list[Tensor]:
        """Views of what a slot holds outside the pool."""
        rings = [part for store in self.stores for part in store.state(slot, mark.length)]
        recurrent = [part for layer in self.site.recurrent for part in layer.state(mark)]
        return recurrent + rings + (self.mtp.state(mark) if self.mtp else [])

    def page(self, number: int) -> list[Tensor]:
        return [part for store in self.stores for part in store.page(number)]

    def _batch(
        self, work: Work, table: Tensor, size: int, rows: int, hidden: Tensor | None
    ) -> Batch:
        columns = Columns(*table[:, :size])._replace(picked=table[-1, : min(rows, size)])
        segments = segments_of(work.spans, work.padded and size)
        return Batch(work.spans, columns, segments, None if hidden is None else hidden[None])

    def _size(self, work: Work) -> tuple[int, bool]:
        return (work.padded, True) if self.captures and work.padded else (work.tokens, False)

    def _inputs(self, work: Work, handoff: Handoff | None, size: int) -> list[Tensor]:
        for store in self.stores:
            store.follow(span.feed for span in work.spans)
        if handoff is None:
            return [work.table]
        hidden = self.stream.receive(handoff)
        if size > work.tokens:
            hidden = torch.nn.functional.pad(hidden, (0, 0, 0, size - work.tokens))
        return [work.table, hidden]

    def _forward(self, batch: Batch) -> Tensor:
        """transformers' own, on one row of all the feeds' tokens."""
        self.site.batch = batch
        tokens, positions = batch.columns.token[None], batch.columns.position[None]
        try:
            output: Tensor = self.model(input_ids=tokens, position_ids=positions, use_cache=False)[
                0
            ]
        except EndOfStage as end:
            (output,) = end.args
        finally:
            del self.site.batch
        return output.squeeze(0)
