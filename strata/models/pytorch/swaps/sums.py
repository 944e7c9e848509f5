"""For modules with no stand-in: their own code, but with the operators' sums.

PyTorch chooses the order of a sum by the shape of the whole tensor, and so by the batch.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from strata.models.pytorch.linear import Linear
from strata.models.pytorch.site import Site
from strata.models.pytorch.swaps.rowwise import Forward

SUMS = frozenset({"linear", "mean"})
"""What routers and unusual norms add up with."""
_LEFT_ALONE = "cpu"  # whose operators are not invariant anyway


class _OwnSums(TorchFunctionMode):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self._site = site

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is functional.linear:
            return self._linear(*arguments, **options)
        if function.__name__ == "mean" and (mean := self._mean(*arguments, **options)) is not None:
            return mean
        return function(*arguments, **options)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        return self._site.operators.project(rows, Linear(weight, bias)).view(*input.shape[:-1], -1)

    def _mean(
        self, input: Tensor, dim: Any = None, keepdim: bool = False, **others: Any
    ) -> Tensor | None:
        if others or dim not in (-1, input.ndim - 1):
            return None
        sums = self._site.operators.add_up(input.reshape(-1, input.shape[-1]))
        return (sums / input.shape[-1]).to(input.dtype).view(*input.shape[:-1], *[1] * keepdim)


def with_own_sums(module: nn.Module, site: Site) -> Forward:
    own, mode = module.forward, _OwnSums(site)

    def forward(*arguments: Any, **options: Any) -> Any:
        with mode:
            return own(*arguments, **options)

    return own if site.device.type == _LEFT_ALONE else forward
