"""Attention over the paged cache: through transformers' interface, or with its module fused."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from strata.models.pytorch.linear import Linear
from strata.models.pytorch.norm import Norm
from strata.models.pytorch.site import Site
from strata.models.pytorch.state.attention import Attention, Rotation

IMPLEMENTATION = "strata"
"""No mask function has this name, so transformers builds no masks."""


def _dispatch(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return module.strata_attention(*arguments, **options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def has_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def unexpanded(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """In place of MLA's `expand_kv`, so that these reach the interface as keys and values."""
    return latent, rotated


def _by_token(heads: Tensor) -> Tensor:
    rows = heads[0].transpose(0, 1)
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _rotation(embeddings: tuple[Tensor, Tensor], site: Site) -> Rotation:
    if (key := id(embeddings[0])) not in site.batch.shared:
        cosine, sine = (part.squeeze(0).contiguous() for part in embeddings)
        site.batch.shared[key] = Rotation(cosine, sine), embeddings  # which keeps the id theirs
    rotation: Rotation = site.batch.shared[key][0]
    return rotation


def adapt(module: Any, layer: Attention, site: Site) -> None:
    """The module runs its own code, up to and after the attention itself."""
    if layer.shape.is_latent:
        module.strata_attention = Latent(module, layer, site).attend_unexpanded
        module.expand_kv = unexpanded
        del module.kv_b_proj
        return

    def attend(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any) -> Tensor:
        tokens, size = queries.shape[2], values.shape[3]
        if missing := layer.shape.size - size:
            values = functional.pad(values, (0, missing))
        key, value = (None, None) if layer.shape.source else (_by_token(keys), _by_token(values))
        layer.sinks = options.get("s_aux")
        mixed = site.operators.attend(_by_token(queries), key, value, None, layer, site.batch)
        return mixed.view(1, tokens, layer.shape.heads, -1)[..., :size]

    module.strata_attention = attend


class Latent:
    """MLA on its latent. The matrices that would expand it go onto the queries and the outputs."""

    def __init__(self, module: Any, layer: Attention, site: Site, *, pairs: bool = False) -> None:
        """With `pairs`, a query's rotary lanes are reordered from neighbours to halves."""
        self._layer, self._site = layer, site
        heads, latent, size = layer.shape.heads, layer.shape.value_size, layer.shape.size
        expansion = module.kv_b_proj.weight.unflatten(0, (heads, -1))
        keys, values = expansion.tensor_split([module.qk_nope_head_dim], dim=1)
        passing = torch.eye(size - latent, dtype=keys.dtype, device=keys.device)
        passing = passing[:, _halves(size - latent)] if pairs else passing
        self._absorb = torch.stack([torch.block_diag(head, passing).T for head in keys])
        self._expand = values.contiguous()

    def attend(self, queries: Tensor, keys: Tensor, rotation: Rotation | None) -> Tensor:
        """`queries` and the result are `[tokens, heads, size]`."""
        operators, batch = self._site.operators, self._site.batch
        absorbed = operators.project_heads(queries, self._absorb)
        mixed = operators.attend(absorbed, keys, None, rotation, self._layer, batch)
        return operators.project_heads(mixed.unflatten(1, (queries.shape[1], -1)), self._expand)

    def attend_unexpanded(
        self, queries: Tensor, latent: Tensor, rotated: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        keys = _by_token(torch.cat([latent, rotated], 3))
        return self.attend(_by_token(queries), keys, None)[None]


def _halves(width: int) -> list[int]:
    return [*range(0, width, 2), *range(1, width, 2)]


def fused(module: Any, layer: Attention, site: Site) -> Callable[..., Any] | None:
    """The whole module's stand-in, if it is made of the usual parts and no others."""
    return (FusedLatent if layer.shape.is_latent else FusedAttention).of(module, layer, site)


class FusedAttention:
    """One projection, of queries, keys, values and any output gate; then one `attend`."""

    def __init__(self, module: Any, parts: list[nn.Linear], layer: Attention, site: Site) -> None:
        self._layer, self._site = layer, site
        heads, kv_heads, size = layer.shape[:3]
        self._rotates = getattr(module, "use_rope", True)
        self._gated = len(parts) > 2 and parts[0].out_features == 2 * heads * size
        rows = torch.arange(sum(part.out_features for part in parts[:-1]))
        order = None
        if self._gated:
            paired, stored = rows.tensor_split([2 * heads * size])
            queries, gates = paired.view(heads, 2, -1).unbind(1)
            order = torch.cat([queries.flatten(), stored, gates.flatten()])
        self._input, self._output = Linear.of(*parts[:-1], order=order), Linear.of(parts[-1])
        # A layer may have no keys of its own, or take its keys for values too.
        planes = (len(rows) // size - heads * (1 + self._gated)) // kv_heads
        self._counts = [heads, *[kv_heads] * planes, *[heads] * self._gated]

    @classmethod
    def of(cls, module: Any, layer: Attention, site: Site) -> Self | None:
        children = dict(module.named_children())
        names = "qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj", "out_proj"
        parts = [children.pop(name) for name in names if name in children]
        given = [children.pop(f"{x}_norm", children.pop(f"{x}_layernorm", None)) for x in "qkv"]
        norms = tuple(Norm.of(norm) if norm else None for norm in given)
        widths = {len(norm.weight) for norm in norms if norm and norm.weight is not None}
        if (
            children
            or list(module.parameters(recurse=False))
            or {type(part) for part in parts} != {nn.Linear}
            or norms.count(None) != given.count(None)
            or widths - {layer.shape.size}
        ):
            return None
        layer.norms = norms
        return cls(module, parts, layer, site)

    def __call__(
        self, hidden_states: Tensor, position_embeddings: Any = None, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        site, operators = self._site, self._site.operators
        projected = operators.project(hidden_states[0], self._input)
        heads = projected.view(projected.shape[0], -1, self._layer.shape.size)
        parts = heads.split_with_sizes(self._counts, 1)
        queries, *stored = parts[: len(parts) - self._gated]
        keys, values = (stored[0], stored[-1]) if stored else (None, None)
        rotates = self._rotates and position_embeddings is not None
        rotation = _rotation(position_embeddings, site) if rotates else None
        mixed = operators.attend(queries, keys, values, rotation, self._layer, site.batch)
        if self._gated:
            mixed = mixed * parts[-1].flatten(1).sigmoid()
        return operators.project(mixed, self._output)[None], None


class FusedLatent:
    """MLA with one first projection. `attend` normalises the latent and rotates what follows it."""

    _PARTS = frozenset({"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"})
    _QUERY_PARTS = {"q_proj"}, {"q_a_proj", "q_a_layernorm", "q_b_proj"}

    def __init__(self, module: Any, layer: Attention, site: Site) -> None:
        self._shape, self._site = layer.shape, site
        pairs = getattr(module.config, "rope_interleave", False)
        self._latent = Latent(module, layer, site, pairs=pairs)
        first, size, latent = module.q_proj or module.q_a_proj, *layer.shape[2:4]
        order = torch.arange(first.out_features + size)
        if pairs:
            order[latent - size :] = order[latent - size :][_halves(size - latent)]
        self._input = Linear.of(first, module.kv_a_proj_with_mqa, order=order)
        self._widen = None
        if module.q_proj is None and (norm := Norm.of(module.q_a_layernorm)):
            self._widen = norm, Linear.of(module.q_b_proj)
        self._output = Linear.of(module.o_proj)
        layer.norms = None, Norm.of(module.kv_a_layernorm), None

    @classmethod
    def of(cls, module: Any, layer: Attention, site: Site) -> Self | None:
        children = dict(module.named_children())
        if children.keys() ^ cls._PARTS not in cls._QUERY_PARTS:
            return None
        known = all(type(part) is nn.Linear or Norm.of(part) for part in children.values())
        return cls(module, layer, site) if known else None

    def __call__(
        self, hidden_states: Tensor, position_embeddings: Any, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        site, operators = self._site, self._site.operators
        projected = operators.project(hidden_states[0], self._input)
        queries, keys = projected.tensor_split([-self._shape.size], dim=1)
        if self._widen:
            norm, linear = self._widen
            queries = operators.project(operators.add_norm(queries, None, norm)[1], linear)
        queries = queries.unflatten(1, (self._shape.heads, -1))
        mixed = self._latent.attend(queries, keys[:, None], _rotation(position_embeddings, site))
        return operators.project(mixed.flatten(1), self._output)[None], None
