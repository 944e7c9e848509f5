"""Matrix products, in the form that is fastest for a window's few rows."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._bias = bias
        # BLAS repacks the weights on every call with several rows, so that 4 rows cost twice as
        # much as one. oneDNN's blocked layout is packed once.
        self._packed = _can_pack(weight)
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, 4) if self._packed else weight
        )

    @classmethod
    def of(cls, *parts: nn.Linear, order: Tensor | None = None) -> Self:
        """One product for layers that read the same input, its outputs taken in `order`."""
        weight = _joined([part.weight for part in parts], order)
        biased = parts[0].bias is not None
        return cls(weight, _joined([part.bias for part in parts], order) if biased else None)

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(rows, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self._weight, self._bias, "none", [], ""
        )
        return product


def _can_pack(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def _joined(parts: Sequence[Tensor], order: Tensor | None) -> Tensor:
    whole = torch.cat(list(parts)) if len(parts) > 1 else parts[0].detach()
    return whole if order is None else whole[order.to(whole.device)]
