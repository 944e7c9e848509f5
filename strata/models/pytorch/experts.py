"""A mixture of experts as the operators see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations import moe

from strata.models.pytorch.quant.layouts import Matrix, kind_of
from strata.models.pytorch.structure import holds_experts

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": lambda rows: functional.gelu(rows, approximate="tanh"),
}


def activation_name(function: Callable[[Tensor], Tensor]) -> str | None:
    """Which of the gate operator's activations it is, by what it computes."""
    if isinstance(function, torch.nn.Module) and list(function.parameters()):
        return None
    inputs = torch.linspace(-6, 6, 101).sinh()
    found = function(inputs.clone())
    same = (name for name, own in ACTIVATIONS.items() if found.allclose(own(inputs), 1e-5, 1e-6))
    return next(same, None)


class Routing(NamedTuple):
    """Takes the experts of the highest scores: the softmax, or with a bias the sigmoid."""

    top_k: int
    normalised: bool
    scale: float = 1.0
    bias: Tensor | None = None
    """Counts for the choice, and not for the weights."""
    groups: int = 1
    kept_groups: int = 1
    """Only so many groups are open, ranked by the sum of their two best."""


class Experts:
    """A module of transformers' experts interface, which states how its matrices are stored."""

    def __init__(self, module: Any) -> None:
        self.module = module
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        self.matrices: list[Any] = [getattr(module, name) for name in names]
        """`[experts, outputs, inputs]`, up and then down. Each is a tensor or a `Matrix`."""
        if module.is_transposed:
            self.matrices = [m.mT if isinstance(m, Tensor) else m for m in self.matrices]
        self.is_packed = any(isinstance(matrix, Matrix) for matrix in self.matrices)
        self.biases: list[Tensor | None] = [
            getattr(module, f"{name}_bias") if module.has_bias else None for name in names
        ]
        self.activate: Callable[[Tensor], Tensor] = (
            module._apply_gate if module.has_gate else module.act_fn
        )
        is_usual = module.has_gate and type(module)._apply_gate is moe._default_apply_gate
        self.gate = activation_name(module.act_fn) if is_usual else None
        """The gate operator's name for `activate`, if it has one."""
        self.kind = type(module), *map(kind_of, self.matrices)

    fits = staticmethod(holds_experts)

    def __call__(self, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """By transformers' own code, if that can read the matrices."""
        if self.is_packed:
            return self._one_by_one(rows, chosen, weights)
        mixed: Tensor = type(self.module).forward(self.module, rows, chosen, weights)
        return mixed

    def _one_by_one(self, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        outputs = rows.new_zeros(*chosen.shape, rows.shape[1])
        for number in set(chosen.flatten().tolist()):
            tokens, ranks = torch.where(chosen == number)
            inner = self.activate(self._product(rows[tokens], 0, number))
            outputs[tokens, ranks] = self._product(inner, 1, number)
        return (outputs.float() * weights[..., None]).sum(1).to(rows.dtype)

    def _product(self, rows: Tensor, step: int, number: int) -> Tensor:
        matrices, biases = self.matrices[step], self.biases[step]
        bias = None if biases is None else biases[number]
        if isinstance(matrices, Matrix):
            return matrices.expert(number).forward(rows, bias)
        return functional.linear(rows, matrices[number], bias)
