"""Matmuls, in the form that is fastest for a window's few rows."""

import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from strata.models.pytorch.quant.layouts import Matrix, Weight, join, kind_of

_TYPICAL_ROWS = 256  # only steers the blocking; this one measured best from 1 row to 256
_EXACT_ROWS, _ROW_STEP = 16, 8

Matmul: TypeAlias = Callable[[Tensor], Tensor]


class Linear:
    def __init__(self, weight: Weight, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.kind = kind_of(weight), bias is None
        self._packed: Matmul | None = None
        if isinstance(weight, Matrix):
            return
        # Given several rows, BLAS repacks the weights on every call, and 4 rows cost twice as
        # much as one. So they are packed once, and only their shape is kept beside that.
        if weight.is_cpu and weight.dtype == torch.float32 and _can_pack():
            self._packed = (_packed_by_mkl if _is_intel() else _packed_by_onednn)(weight, bias)
            self.weight = _shape_of(weight)

    @classmethod
    def of(cls, *parts: nn.Linear, order: Tensor | None = None) -> Self:
        """One product for layers that read the same input, its outputs taken in `order`."""
        weight = join([part.weight for part in parts], order)
        if all(part.bias is None for part in parts):
            return cls(weight)
        like = next(part.bias for part in parts if part.bias is not None)
        biases = [like.new_zeros(p.out_features) if p.bias is None else p.bias for p in parts]
        bias = torch.cat(tuple(biases)).detach()
        return cls(weight, bias if order is None else bias[order.to(bias.device)])

    def __call__(self, rows: Tensor) -> Tensor:
        if isinstance(self.weight, Matrix):
            return self.weight.forward(rows, self.bias)
        if self._packed is None:
            return functional.linear(rows, self.weight, self.bias)
        return self._packed(rows)


def _packed_by_mkl(weight: Tensor, bias: Tensor | None) -> Matmul:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply, shape = torch.ops.mkl._mkl_linear.default, _shape_of(weight)
    return lambda rows: multiply(rows, packed, shape, bias, rows.shape[0])


def _packed_by_onednn(weight: Tensor, bias: Tensor | None) -> Matmul:
    """On AMD's processors MKL gains little by packing: 4 rows cost 2.2 times one, and here 1.3."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default

    def matmul(rows: Tensor) -> Tensor:
        # It keeps a kernel of about 1 MiB for each count of rows, so the counts are kept few.
        count = len(rows)
        padding = -count % _ROW_STEP if count > _EXACT_ROWS else 0
        padded = functional.pad(rows, (0, 0, 0, padding)) if padding else rows
        result: Tensor = multiply(padded, packed, bias, "none", [], "")
        return result[:count] if padding else result

    return matmul


def _shape_of(weight: Tensor) -> Tensor:
    return weight.new_zeros(()).expand(weight.shape)


def _can_pack() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkl, "_mkl_linear")


@cache
def _is_intel() -> bool:
    linux = Path("/proc/cpuinfo")
    return "GenuineIntel" in (linux.read_text() if linux.exists() else platform.processor())
