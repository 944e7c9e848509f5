"""Matrix products, in the form that is fastest for a window's few rows."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

_TYPICAL_ROWS = 256  # only steers MKL's blocking; this one measured best from 1 row to 256


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias, self._packed = weight, bias, None
        # Given several rows, BLAS repacks the weights on every call, and 4 rows cost twice as
        # much as one. So they are packed once, and only their shape is kept beside that.
        if weight.is_cpu and weight.dtype == torch.float32 and _can_pack():
            self._packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _TYPICAL_ROWS)
            self.weight = weight.new_zeros(()).expand(weight.shape)

    @classmethod
    def of(cls, *parts: nn.Linear, order: Tensor | None = None) -> Self:
        """One product for layers that read the same input, its outputs taken in `order`."""
        weight = _joined([part.weight for part in parts], order)
        biased = parts[0].bias is not None
        return cls(weight, _joined([part.bias for part in parts], order) if biased else None)

    def __call__(self, rows: Tensor) -> Tensor:
        if self._packed is None:
            return functional.linear(rows, self.weight, self.bias)
        product: Tensor = torch.ops.mkl._mkl_linear.default(
            rows, self._packed, self.weight, self.bias, rows.shape[0]
        )
        return product


def _can_pack() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkl, "_mkl_linear")


def _joined(parts: Sequence[Tensor], order: Tensor | None) -> Tensor:
    whole = torch.cat(list(parts)) if len(parts) > 1 else parts[0].detach()
    return whole if order is None else whole[order.to(whole.device)]
