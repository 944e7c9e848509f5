"""Fills a model's outline with weights, one tensor at a time."""

import copy
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from strata.errors import ModelError
from strata.models.pytorch import platform
from strata.models.pytorch.memory import room_for
from strata.models.pytorch.quant.layouts import Matrix, Packed, Weight, parts_of, unpacked
from strata.models.pytorch.structure import holds_experts, towers

Source: TypeAlias = Callable[[torch.device], Weight]
"""Reads one weight onto a device. For the meta device it reads nothing, and gives the real size.

A tensor has the shape of its parameter. A packed matrix is always `[..., outputs, inputs]`, even
where a module keeps its experts transposed.
"""

_ALIGNMENT = 256
_UNPOOLED = ("cpu", "meta")
# Their owners compute with the weight itself: MLA folds it into others, and routers cast it.
_UNPACKED = re.compile(r"(^|\.)(kv_b_proj|gate|router|router\.\w+)$")


def fill(
    outline: Any,
    sources: Mapping[str, Source],
    devices: Mapping[str, str],
    *,
    origin: str,
    progress: bool = False,
) -> Any:
    """Makes a fresh meta outline into the model. Its towers stay empty.

    `sources` go by the names in its state dict, and `devices` by the names of modules. A tied
    weight needs one source. With `{"": "meta"}` the outline checks every shape, and takes the real
    sizes, from which memory is planned. `origin` names the checkpoint in errors.
    """
    unused = tuple(f"{name}." for name in towers(outline))
    slots = {
        name: slot
        for name, slot in outline.state_dict(keep_vars=True).items()
        if not name.startswith(unused)
    }
    given = {id(slots[name]): name for name in reversed(slots) if name in sources}
    if missing := [name for name, slot in slots.items() if id(slot) not in given]:
        raise ModelError(f"{origin} lacks {len(missing)} of its tensors, such as {missing[0]}")
    dtype, precise = outline.dtype, _kept_in_float32(outline)

    def read(name: str, source: str, device: torch.device) -> Weight:
        weight, slot = _suited(outline, name, sources[source](device), origin), slots[name]
        kept = torch.float32 if any(re.search(p, name) for p in precise) else slot.dtype
        return _typed(weight, dtype if isinstance(weight, Matrix) else kept, slot)

    bar = tqdm(
        desc="Loading weights",
        total=sum(slot.numel() for slot in slots.values()),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        disable=not (progress and sys.stderr.isatty()),
    )
    with bar, room_for("the weights"), torch.no_grad():
        _compute_buffers(outline, devices, unused)
        tied: dict[str, Weight] = {}
        for name, slot in slots.items():
            source = name if name in sources else given[id(slot)]
            if source not in tied:
                tied[source] = _compactly(partial(read, name, source), _device_of(source, devices))
            path, _, attribute = name.rpartition(".")
            put(outline.get_submodule(path), attribute, tied[source])
            bar.update(slot.numel())
    return outline.requires_grad_(False)


def _compactly(read: Source, device: torch.device) -> Weight:
    """Holes between a GPU's weights would otherwise take a third as much again."""
    if device.type in _UNPOOLED:
        return read(device)
    with platform.aside(device):
        weight = read(device)
    if isinstance(weight, Tensor):
        return copy.deepcopy(weight)
    for part in parts_of(weight):
        own = {"low": part} if isinstance(part, Tensor) else dict(part.named_parameters())
        _move_to_one_block([own.pop(name) for name in Packed.PLANES if name in own])
        for tensor in own.values():  # these outlive the planes, when matrices are joined
            _move_to_one_block([tensor])
    return weight


def _move_to_one_block(tensors: Sequence[Tensor]) -> None:
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    block = torch.empty(sum(sizes), dtype=torch.uint8, device=tensors[0].device)
    for tensor, place in zip(tensors, block.split_with_sizes(sizes), strict=True):
        tensor.data = platform.laid_out(place, [tensor])[0].copy_(tensor)


def put(module: nn.Module, name: str, weight: Weight) -> None:
    """In the place of a parameter, a buffer or a packed matrix."""
    if name not in module._buffers:
        delattr(module, name)
        if not isinstance(weight, Matrix | nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=False)
    setattr(module, name, weight)


def _suited(outline: Any, name: str, weight: Weight, origin: str) -> Weight:
    """Of the right shape, and unpacked unless the fast path multiplies or looks it up."""
    path, _, attribute = name.rpartition(".")
    module = outline.get_submodule(path)
    shape = [*getattr(module, attribute).shape]
    is_experts = holds_experts(module) and len(shape) == 3
    if isinstance(weight, Matrix) and is_experts and module.is_transposed:
        shape[1:] = shape[2], shape[1]
    if [*weight.shape] != shape:
        raise ModelError(
            f"{origin} does not match its configuration: {name} is {[*weight.shape]}, not {shape}"
        )
    is_linear = type(module) is nn.Linear and not _UNPACKED.search(path)
    is_table = isinstance(module, nn.Embedding) and isinstance(weight, Packed)
    stays = is_experts or (attribute == "weight" and (is_linear or is_table))
    return weight if stays else unpacked(weight)


def _typed(weight: Weight, dtype: torch.dtype, slot: Tensor) -> Weight:
    if isinstance(weight, Tensor):
        weight = weight.to(dtype).contiguous()
        return nn.Parameter(weight, False) if isinstance(slot, nn.Parameter) else weight
    for part in weight, *parts_of(weight):
        if isinstance(part, Matrix):
            part.dtype = dtype
    return weight.to(dtype)  # which reaches only the parts that are not packed


def _kept_in_float32(outline: Any) -> list[str]:
    """Patterns of the names that transformers' loader would not round."""
    names = [*(outline._keep_in_fp32_modules_strict or ())]
    if outline.dtype == torch.float16:
        names += outline._keep_in_fp32_modules or ()
    return [name.replace("*", ".*") for name in names]


def _compute_buffers(outline: Any, devices: Mapping[str, str], unused: tuple[str, ...]) -> None:
    """Those that no checkpoint holds, such as rotary frequencies."""
    for path, module in outline.named_modules():
        names = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
        device = _device_of(path, devices)
        if names and device.type != "meta" and not f"{path}.".startswith(unused):
            for name in names:
                setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
            _owner(outline, path)._init_weights(module)
            for name in names:
                setattr(module, name, getattr(module, name).to(device))


def _owner(outline: Any, path: str) -> Any:
    """The innermost model around a module. A multimodal one may not know its decoder's parts."""
    while not hasattr(owner := outline.get_submodule(path), "_init_weights"):
        path = path.rpartition(".")[0]
    return owner


def _device_of(name: str, devices: Mapping[str, str]) -> torch.device:
    while name and name not in devices:
        name = name.rpartition(".")[0]
    return torch.device(devices.get(name) or next(iter(devices.values())))
