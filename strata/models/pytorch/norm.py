"""RMS norms. transformers has a class for each model, so they are known by what they compute."""

import copy
import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_PROBE_WIDTH = 16  # for a norm with no weight, which takes any width


class Norm(NamedTuple):
    weight: Tensor | None
    """In float32."""
    epsilon: float

    @classmethod
    def of(cls, module: Any) -> "Norm | None":
        """What equals the module, if anything does."""
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        weight = getattr(module, "weight", None)
        takes_rows_only = len(inspect.signature(module.forward).parameters) == 1
        if not (epsilon and takes_rows_only and "RMSNorm" in type(module).__name__):
            return None
        if weight is not None and weight.ndim != 1:
            return None
        width = _PROBE_WIDTH if weight is None else len(weight)
        rows = torch.arange(width).sin().add(0.5) * torch.tensor([[1.0], [epsilon**0.5]])
        expected = copy.deepcopy(module).to("cpu", torch.float32)(rows)
        # Some kinds store their weight's distance from 1.
        for scale in [None] if weight is None else [weight.float(), weight.float() + 1]:
            found = cls(None if scale is None else scale.cpu(), epsilon)(rows)
            if torch.allclose(found, expected, 1e-4, 1e-6, equal_nan=True):
                return cls(scale, epsilon)
        return None

    @classmethod
    def of_gated(cls, module: Any) -> "Norm | None":
        """The same for a module of rows and gates, if it normalises and then gates by `silu`."""
        epsilon, weight = getattr(module, "variance_epsilon", None), module.weight
        if not epsilon or weight.is_meta:
            return None
        rows = torch.arange(len(weight)).sin().add(0.5) * torch.tensor([[1.0], [epsilon**0.5]])
        gates = 3 * torch.arange(len(weight)).cos().expand_as(rows)
        expected = copy.deepcopy(module).to("cpu", torch.float32)(rows, gates)
        found = cls(weight.float().cpu(), epsilon)(rows) * functional.silu(gates)
        is_same = torch.allclose(found, expected, 1e-4, 1e-6, equal_nan=True)
        return cls(weight.float(), epsilon) if is_same else None

    def __call__(self, rows: Tensor) -> Tensor:
        # Half the steps of `torch.rms_norm`, and for a few rows each step costs the same.
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
        epsilon = _constant(self.epsilon, rows.device)
        squares = torch.addcmul(epsilon, lengths, lengths, value=1 / rows.shape[-1])
        scaled = rows * squares.rsqrt_()
        return (scaled if self.weight is None else scaled.mul_(self.weight)).to(rows.dtype)


@cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, device=device)
