"""A multi-token-prediction head on the device: it follows each pass, and drafts between them.

Its one layer keeps K/V in the pool's pages. The model's last hidden states are stored by version,
as recurrent state is, with a row for each count of drafts that may be kept. So a slot's `Mark`
finds the one to go on from, and version 0 gives zeros.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from strata.config import MAX_WINDOW_ROWS
from strata.models.pytorch.batch import Batch, Columns, Mark
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.quant.layouts import Weight, look_up
from strata.models.pytorch.site import Site

NO_DRAFT = -1
_UNREAD = 1  # a row of version 0, which has no drafts. Padding's columns lead here too.


class Mtp:
    def __init__(
        self, modules: Any, site: Site, *, embedding: Weight, output: Linear, weight_bytes: int
    ) -> None:
        """`modules` are those of `mtp_weights`, with their stand-ins on a site of their own."""
        self.site, self.output, self.weight_bytes = site, output, weight_bytes
        (self.store,) = site.stores.values()
        self._modules, self._embedding = modules, embedding
        shape = site.versions * MAX_WINDOW_ROWS, embedding.shape[1]
        self._hidden = torch.zeros(shape, dtype=site.dtype, device=site.device)

    def state(self, mark: Mark) -> list[Tensor]:
        return [self._hidden[mark.version * MAX_WINDOW_ROWS + mark.pending]]

    def follow(self, batch: Batch, hidden: Tensor) -> None:
        """Store K/V for a pass's tokens, and those of its `hidden` states that may be the last."""
        columns, layer = batch.columns, self._modules.layer
        before = torch.where(columns.rank[:, None] > 0, hidden.roll(1, 0), self._last(columns))
        kept = columns.drafts + 1 - columns.left
        places = (columns.target * MAX_WINDOW_ROWS + kept).masked_fill_(kept < 0, _UNREAD)
        self._hidden.index_copy_(0, places.long(), hidden)
        with self._running(batch):
            rows, options = self._inputs(columns.token, before)
            layer.self_attn(layer.input_layernorm(rows), **options)  # the rest stores nothing

    def draft(self, steps: Sequence[Batch]) -> Tensor:
        """`[steps, feeds]`, with `NO_DRAFT` where logits are not finite.

        Each step has one token of the first feeds of the step before. It stores K/V past what the
        slots have committed, and the next pass overwrites that.
        """
        tokens, hidden = steps[0].columns.token, self._last(steps[0].columns)
        drafts = tokens.new_empty(len(steps), len(tokens))
        for found, batch in zip(drafts, steps, strict=True):
            count = len(batch.columns.token)
            with self._running(batch):
                rows, options = self._inputs(tokens[:count], hidden[:count])
                hidden = self._modules.norm(self._modules.layer(rows, **options))[0]
            logits = self.site.operators.project(hidden, self.output)
            tokens = logits.argmax(1)
            found[:count] = tokens.masked_fill(~logits.isfinite().all(1), NO_DRAFT)
        return drafts

    def _last(self, columns: Columns) -> Tensor:
        return self._hidden.index_select(0, columns.source * MAX_WINDOW_ROWS + columns.pending)

    def _inputs(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The arguments of the layer, and of its attention."""
        modules, embedded = self._modules, look_up(self._embedding, tokens)
        joined = torch.cat([modules.enorm(embedded), modules.hnorm(hidden)], dim=1)
        rows = modules.eh_proj(joined)[None]
        positions = self.site.batch.columns.position[None]
        if hasattr(modules.rotary, "mrope_section"):  # an axis each for time, height and width
            positions = positions.expand(3, 1, -1)
        rotation = modules.rotary(rows, positions)
        return rows, {"position_embeddings": rotation, "attention_mask": None}

    @contextmanager
    def _running(self, batch: Batch) -> Iterator[None]:
        self.site.batch = replace(batch, shared={})
        try:
            yield
        finally:
            del self.site.batch
