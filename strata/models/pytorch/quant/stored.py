"""The weights of a quantised safetensors checkpoint, under its own names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from strata.errors import ModelError
from strata.models.pytorch import checkpoint
from strata.models.pytorch.quant import formats
from strata.models.pytorch.quant.layouts import UnfitGroups, Weight, moved
from strata.models.pytorch.structure import NotFast

_PART = re.compile(
    r"(.*)\.(qweight|qzeros|scales|g_idx|weight(?:_\w+)?|pre_quant_scale|svdquant_\w+)"
)
_EXPERTS_PART = re.compile(r"(.*_proj)_(blocks|scales|scale_inv)")
_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


class Stored:
    """A quantised layer's tensors count as one weight, named as if it were not quantised."""

    def __init__(self, files: Iterable[str], method: formats.Method, origin: str) -> None:
        self._method, self._origin = method, origin
        self._homes: dict[str, Any] = {}
        self._meta: dict[str, Weight] = {}
        for file in files:
            opened = checkpoint.opened(file, origin)
            self._homes |= dict.fromkeys(opened.keys(), opened)
        self.parts: dict[str, dict[str, str]] = defaultdict(dict)
        """For each weight, the names of its tensors in the checkpoint, by what they are."""
        for name in self._homes:
            if found := _PART.fullmatch(name):
                self.parts[f"{found[1]}.weight"][found[2]] = name
            elif found := _EXPERTS_PART.fullmatch(name):
                self.parts[found[1]][found[2].replace("scale_inv", "weight_scale_inv")] = name
            else:
                self.parts[name]["weight"] = name

    def is_packed(self, name: str) -> bool:
        return self.parts[name].keys() != {"weight"}

    def read(self, name: str, device: torch.device) -> Weight:
        given = {
            part: self._tensor(stored, torch.device("cpu") if part in formats.DECISIVE else device)
            for part, stored in self.parts[name].items()
        }
        if not self.is_packed(name):
            if given["weight"].itemsize == 1 and given["weight"].ndim > 1:
                raise ModelError(f"{self._origin} lacks the scales of {name}")
            return given["weight"]
        if not (read := formats.reader_for(self._method, frozenset(given))):
            raise NotFast(f"its quantised {name} is stored as {', '.join(sorted(given))}")
        with self._explained(name):
            if device.type != "meta":
                return read(given, self._method)
            # Meta tensors are slow to compute with, and there may be thousands of like experts.
            kind = str([(part, _kind(part, tensor)) for part, tensor in given.items()])
            if kind not in self._meta:
                self._meta[kind] = read(given, self._method)
            return moved(self._meta[kind], device)

    def _tensor(self, name: str, device: torch.device) -> Tensor:
        header = self._homes[name].get_slice(name)
        if header.get_dtype() not in _TYPES:
            raise NotFast(f"its {name} is of {header.get_dtype()}")
        if not all(header.get_shape()):
            raise ModelError(f"{name} of {self._origin} is empty")
        if device.type == "meta":
            return torch.empty(header.get_shape(), dtype=_TYPES[header.get_dtype()], device=device)
        tensor: Tensor = self._homes[name].get_tensor(name).to(device)
        return tensor

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnfitGroups as reason:
            raise NotFast(f"its quantised {name} does not suit the kernels: {reason}") from None
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"cannot read {name} of {self._origin}: {error}") from None


def _kind(part: str, tensor: Tensor) -> Any:
    if part not in formats.DECISIVE or tensor.ndim != 1:
        return tensor.shape, tensor.dtype
    if part == "weight_shape":
        return tensor.tolist()
    return (
        tensor.shape,
        bool((tensor.diff() >= 0).all()),
        tensor.unique(return_counts=True)[1].tolist(),
    )
