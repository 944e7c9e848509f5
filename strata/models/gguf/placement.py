"""Which of a model's weights go to the GPUs, and which stay in RAM."""

import ctypes
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from strata.config import Config
from strata.errors import InputError, ModelError
from strata.models.gguf.library import Gpu, describe_build, ggml, gpus, llama, warn_of_idle_gpu
from strata.models.gguf.tensors import layer_of, output_bytes

ALL = -1
# On each card: for the driver, the desktop, kernels' workspaces, and what work buffers grow by once
# they hand out hidden states.
_HEADROOM = 2**30
_EXPERTS = r"\.ffn_\w*exps"


@dataclass(frozen=True, kw_only=True)
class Placement:
    layers: int
    """On the GPUs: the last so many, where the output matrix counts as the very last."""
    cpu_moe: int = 0
    """The first so many layers keep their experts in RAM."""
    gpu: int | None = None
    """The one GPU to use; by default all."""
    split: tuple[int, ...] = field(default=(), repr=False)
    """How many of `layers` each GPU takes. It follows free memory, so it names no cache."""

    def settings(self) -> dict[str, Any]:
        """Fields of `llama_model_params`."""
        settings: dict[str, Any] = {"n_gpu_layers": self.layers}
        if self.gpu is not None:
            settings |= {"split_mode": llama().LLAMA_SPLIT_MODE_NONE, "main_gpu": self.gpu}
        elif len(self.split) > 1:  # llama.cpp's own takes every layer for the same size
            shares = (ctypes.c_float * llama().llama_max_devices())(*self.split)
            settings["tensor_split"] = ctypes.cast(shares, ctypes.POINTER(ctypes.c_float))
        if self.cpu_moe:
            layers = r"\d+" if self.cpu_moe == ALL else "|".join(map(str, range(self.cpu_moe)))
            settings["tensor_buft_overrides"] = _in_ram(rf"blk\.({layers}){_EXPERTS}")
        return settings

    def hardware(self) -> str:
        if not self.layers:
            return "CPU"
        names = " + ".join(gpu.description for gpu in self._gpus())
        if self.layers != ALL:
            return f"{names}, with --gpu-layers {self.layers}"
        return f"{names}, with experts in RAM" if self.cpu_moe else names

    def last_gpu(self) -> str | None:
        """The one that holds the output matrix, as the sampler's backends name it, if they do."""
        found = re.fullmatch(r"(CUDA|ROCm)(\d+)", self._gpus()[-1].name) if self.layers else None
        return found and f"{'cuda' if found[1] == 'CUDA' else 'hip'}:{found[2]}"

    def free_bytes(self) -> list[int] | None:
        """What the model may take of each of its GPUs. None if one of them does not tell."""
        free = [gpu.free_bytes() for gpu in self._gpus()]
        return None if None in free else [max((each or 0) - _HEADROOM, 0) for each in free]

    def _gpus(self) -> list[Gpu]:
        return gpus() if self.gpu is None else [gpus()[self.gpu]]


def asked_placement(options: Config) -> Placement:
    """Every layer goes to the GPUs that the build has, unless the options say otherwise."""
    device = options.device or "auto"
    layers = ALL if options.gpu_layers is None else options.gpu_layers
    if not (named := re.fullmatch(r"auto|cpu|(cuda|xpu|mps)(?::(\d+))?", device)):
        raise InputError(f"device must be cpu, cuda, cuda:N, xpu or xpu:N, not {device!r:.40}")
    if device == "cpu" and options.gpu_layers:
        raise InputError("--gpu-layers cannot go with --device cpu")
    count, index = len(gpus()), int(named[2] or 0)
    if layers != 0 and (named[1] or options.gpu_layers) and index >= count:
        raise ModelError(
            f"llama.cpp has no such GPU to offload to ({describe_build()}): install its CUDA, HIP, "
            "SYCL or Vulkan build, or leave out --gpu-layers and --device"
        )
    if device == "auto" and layers and not count:
        warn_of_idle_gpu()
    if device == "cpu" or not count or not layers:
        return Placement(layers=0)
    return Placement(layers=layers, cpu_moe=options.cpu_moe or 0, gpu=index if named[2] else None)


class Footprint:
    """What a model's weights take of the GPUs, under any placement."""

    def __init__(self, sizes: Mapping[str, int], layers: int, head_layers: int) -> None:
        """A head's layers follow the model's. They count for `--gpu-layers` even if left out."""
        self.layers = layers
        self._sizes, self._head_layers = sizes, head_layers
        self._positions = layers + head_layers + 1
        self._dense, self._experts = [0] * self._positions, [0] * self._positions
        for name, size in sizes.items():
            if (layer := layer_of(name)) is not None and layer < layers + head_layers:
                (self._experts if re.search(_EXPERTS, name) else self._dense)[layer] += size
        self._dense[-1] = output_bytes(sizes)  # the embedding stays in RAM
        self.has_experts = any(self._experts)

    def without_head(self) -> "Footprint":
        own = {name: n for name, n in self._sizes.items() if (layer_of(name) or 0) < self.layers}
        return Footprint(own, self.layers, self._head_layers)

    def layers_on_gpu(self, placement: Placement) -> int:
        """Of the model's own."""
        return max(self.layers - self._first(placement), 0)

    def fit(
        self, asked: Placement, state: int, rooms: Sequence[int], *, moves_experts: bool
    ) -> Placement:
        """The fullest placement that fits. Experts leave first: a token reads few of them.

        `state` is the bytes of KV cache and recurrent state, which lie where their layers do.
        """
        for placement in self._emptier(asked, moves_experts):
            if split := self._split(placement, state, rooms):
                return replace(placement, split=split)
        return Placement(layers=0)

    def _split(self, placement: Placement, state: int, rooms: Sequence[int]) -> tuple[int, ...]:
        """The layers of each GPU, which fill them about evenly. Empty if they do not fit."""
        first = self._first(placement)
        experts_from = max(first, self._positions if placement.cpu_moe < 0 else placement.cpu_moe)
        sizes = [
            self._dense[at]
            + self._experts[at] * (at >= experts_from)
            + state // self.layers * (at < self.layers)
            for at in range(first, self._positions)
        ]
        # For a prompt, what lies in RAM passes through the first GPU, a layer at a time.
        passing = max([0, *self._dense[:first]]) + max([0, *self._experts[:experts_from]])
        rooms = [rooms[0] - passing, *rooms[1:]]
        for tenths in range(1, 11):
            counts: list[int] = []
            for room in rooms:
                counts.append(bisect_right([*accumulate(sizes[sum(counts) :])], room * tenths / 10))
            if sum(counts) == len(sizes):
                return tuple(counts)
        return ()

    def _emptier(self, asked: Placement, moves_experts: bool) -> Iterator[Placement]:
        yield asked
        if moves_experts and self.has_experts:
            yield from (replace(asked, cpu_moe=count) for count in range(1, self._positions - 1))
            yield (asked := replace(asked, cpu_moe=ALL))
        yield from (replace(asked, layers=count) for count in range(self._positions - 1, 0, -1))

    def _first(self, placement: Placement) -> int:
        return 0 if placement.layers == ALL else max(self._positions - placement.layers, 0)


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buft", ctypes.c_void_p))


def _in_ram(pattern: str) -> ctypes.c_void_p:
    """A list that ends with an empty entry. The pointer keeps it alive."""
    ram = ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    return ctypes.cast((_Override * 2)(_Override(pattern.encode(), ram)), ctypes.c_void_p)
