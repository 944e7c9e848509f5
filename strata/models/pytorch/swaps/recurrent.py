"""Adapters for the modules that carry state of a fixed size from token to token."""

from typing import Any

import torch
from torch import Tensor, nn

from strata.models.pytorch.linear import Linear
from strata.models.pytorch.norm import Norm
from strata.models.pytorch.site import Site
from strata.models.pytorch.state.recurrent import Convolution, Recurrence
from strata.models.pytorch.swaps.sums import with_own_sums


class ShortConvolution:
    """LFM2's: a convolution between two gates."""

    def __init__(self, module: Any, site: Site) -> None:
        taps = module.conv.weight.squeeze(1)
        self.layer = Convolution(taps=taps, bias=module.conv.bias, versions=site.versions)
        self._input, self._output = Linear.of(module.in_proj), Linear.of(module.out_proj)
        self._site = site

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        operators = self._site.operators
        before, after, rows = operators.project(hidden_states[0], self._input).chunk(3, dim=1)
        mixed = operators.convolve(before * rows, self.layer, self._site.batch)
        return operators.project(after * mixed, self._output)[None]


class _Recurrent:
    """A projected row is a `Recurrence`'s input, and then the gate of the module's own norm."""

    def __init__(self, module: Any, site: Site, layer: Recurrence, projection: Linear) -> None:
        self.layer, self._site = layer, site
        self._input, self._output = projection, Linear.of(module.out_proj)
        self._norm = Norm.of_gated(module.norm)
        self._own_norm, self._norm_size = with_own_sums(module.norm, site), len(module.norm.weight)

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        operators = self._site.operators
        projected = operators.project(hidden_states[0], self._input)
        mixed = operators.recur(projected, self.layer, self._site.batch)
        mixed = mixed.view(len(mixed), -1, self._norm_size)  # a head, or all of them
        gates = projected[:, self.layer.logged :].view(mixed.shape)
        norm = self._norm
        gated = operators.gate_norm(mixed, gates, norm) if norm else self._own_norm(mixed, gates)
        return operators.project(gated.flatten(1).to(mixed.dtype), self._output)[None]


class DeltaNet(_Recurrent):
    def __init__(self, module: Any, site: Site) -> None:
        layer = Recurrence(
            taps=module.conv1d.weight.squeeze(1),
            bias=module.conv1d.bias,
            versions=site.versions,
            key_heads=module.num_k_heads,
            heads=module.num_v_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            decay=-module.A_log.float().exp(),
            decay_bias=module.dt_bias.float(),
        )
        super().__init__(module, site, layer, self._projection(module))

    def _projection(self, module: Any) -> Linear:
        return Linear.of(module.in_proj_qkv, module.in_proj_b, module.in_proj_a, module.in_proj_z)


class InterleavedDeltaNet(DeltaNet):
    def _projection(self, module: Any) -> Linear:
        """Qwen3-Next's own method, run on row numbers, tells the order."""
        parts = module.in_proj_qkvz, module.in_proj_ba
        widths = [part.out_features for part in parts]
        numbers = torch.arange(sum(widths))[None, None].split(widths, dim=-1)
        query, key, value, gate, write, forget = module.fix_query_key_value_ordering(*numbers)
        order = torch.cat([rows.flatten() for rows in (query, key, value, write, forget, gate)])
        return Linear.of(*parts, order=order)


class Mamba2(_Recurrent):
    def __init__(self, module: Any, site: Site) -> None:
        inner, keyed = module.intermediate_size, module.n_groups * module.ssm_state_size
        widths = [inner, inner, keyed, keyed, module.num_heads]
        gate, value, key, query, step = torch.arange(module.in_proj.out_features).split(widths)
        channels = (torch.cat([query, key, value]) - inner).to(module.D.device)
        bias = module.conv1d.bias
        low, high = module.time_step_limit
        layer = Recurrence(
            taps=module.conv1d.weight.squeeze(1)[channels],
            bias=None if bias is None else bias[channels],
            versions=site.versions,
            key_heads=module.n_groups,
            heads=module.num_heads,
            key_size=module.ssm_state_size,
            value_size=module.head_dim,
            decay=-module.A_log.float().exp(),
            decay_bias=module.dt_bias.float(),
            skip=module.D.float(),
            step_limits=(float(low), float(high)),
        )
        order = torch.cat([query, key, value, step, gate])
        super().__init__(module, site, layer, Linear.of(module.in_proj, order=order))


Adapter = type[ShortConvolution | DeltaNet | Mamba2]

# By the module's children that have weights.
_ADAPTERS: dict[str, Adapter] = {
    "conv in_proj out_proj": ShortConvolution,
    "conv1d in_proj norm out_proj": Mamba2,
    "conv1d in_proj_a in_proj_b in_proj_qkv in_proj_z norm out_proj": DeltaNet,
    "conv1d in_proj_ba in_proj_qkvz norm out_proj": InterleavedDeltaNet,
}


def adapter_for(module: nn.Module) -> Adapter | None:
    weighted = (name for name, child in module.named_children() if hasattr(child, "weight"))
    return _ADAPTERS.get(" ".join(sorted(weighted)))
