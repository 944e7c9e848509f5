"""What the swapped modules of one stage share: a device, state, operators and the current pass."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from strata.models.pytorch.batch import Batch
from strata.models.pytorch.experts import Experts, Routing
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.norm import Norm
from strata.models.pytorch.state.attention import Attention, AttentionShape, Rotation
from strata.models.pytorch.state.kv import KvLayout, KvStore, LayerKv
from strata.models.pytorch.state.recurrent import Convolution, Recurrence


class Operators(Protocol):
    """The steps of a layer. The modules `plain` and `fused` each provide them."""

    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum, and the sum normalised."""

    def gate_norm(self, rows: Tensor, gates: Tensor, norm: Norm) -> Tensor:
        """Each head of `[tokens, heads, size]` normalised, times the `silu` of its gates."""

    def add_up(self, rows: Tensor) -> Tensor:
        """`[rows, 1]`, in float32."""

    def project(
        self, rows: Tensor, linear: Linear, gate: str | None = None, scores: bool = False
    ) -> Tensor:
        """With a `gate`, `silu` or `gelu` of the first half times the second.

        With `scores`, the sigmoid of each product, in float32.
        """

    def project_heads(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """`[tokens, heads, inputs]` through `[heads, outputs, inputs]`."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        rotation: Rotation | None,
        layer: Attention,
        batch: Batch,
    ) -> Tensor:
        """Normalise and rotate `[tokens, heads, size]`, store any keys and values, and attend.

        Nothing past the end of a feed is read, so stale NaN there is harmless.
        """

    def convolve(self, inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
        """Also stores each feed's new version."""

    def recur(self, projected: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        """Convolve, run the recurrence, and store each feed's new version."""

    def route(self, given: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """For each row, its experts' weights and numbers. A tie goes to the lower number.

        With a bias it is given scores, and else logits: so the twins rank the very same numbers.
        """

    def mix_experts(
        self, rows: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, shared: Tensor | None
    ) -> Tensor:
        """For each row, the weighted sum of its chosen experts' outputs, plus `shared`."""


@dataclass(eq=False)
class Site:
    device: torch.device
    dtype: torch.dtype
    slots: int
    context: int
    versions: int
    layout: KvLayout
    operators: Operators
    batch: Batch = field(init=False)
    """Only during a pass. Not every model hands keywords on to its layers."""
    output: Linear = field(init=False)
    """The matrix that gives logits, on the last stage."""
    stores: dict[Hashable, KvStore] = field(default_factory=dict)
    attentions: dict[str, Attention] = field(default_factory=dict)
    recurrent: list[Convolution] = field(default_factory=list)
    choices: set[str] = field(default_factory=set)
    """What else decides the numbers in the cache."""

    def attention(self, name: str, shape: AttentionShape) -> Attention:
        """Gives a layer its place in the KV cache. It has memory once its store is allocated."""
        kv = self.attentions[shape.source].kv if shape.source else self._kv(shape)
        self.attentions[name] = Attention(shape, kv, shape.window or self.context)
        return self.attentions[name]

    def _kv(self, shape: AttentionShape) -> LayerKv:
        window = shape.window if self.layout.ring_pages(shape.window) else None
        if (shape.size, window) not in self.stores:
            like = torch.empty(shape.size, dtype=self.dtype, device=self.device)
            self.stores[shape.size, window] = KvStore(
                self.layout, like, slots=self.slots, context=self.context, window=window
            )
        return LayerKv(self.stores[shape.size, window], shape.planes)
