"""Reads the options that name devices and number types."""

import logging
import re
from typing import Any, NamedTuple

import torch

from strata.config import Config
from strata.errors import InputError
from strata.kernels.hardware import GPU_KINDS, list_gpus, warn_of_idle_gpu, why_unusable
from strata.models.pytorch import platform

_log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# By `model_type`. Their activations pass 65,504, the largest float16.
_OVERFLOWING = re.compile(r"gemma[2-9].*|glm4")


class Share(NamedTuple):
    """A stage's device, and its number of layers if the user gave one."""

    device: torch.device
    layers: int | None = None


def read_shares(options: Config) -> list[Share]:
    if options.gpu_layers is not None:
        raise InputError("--gpu-layers is for GGUF files; this model takes --layer-split")
    if options.cpu_moe:
        raise InputError("--cpu-moe is for GGUF files; this model takes --layer-split")
    if options.kv_dtype == "q4_0":
        raise InputError("--kv-dtype q4_0 is for GGUF files; this model takes int8")
    if options.layer_split is None:
        return [Share(read_device(options.device or "auto"))]
    if options.device not in (None, "auto"):
        raise InputError("give --device or --layer-split, not both")
    return [_read_share(part) for part in options.layer_split.split(",")]


def _read_share(text: str) -> Share:
    if not (match := re.fullmatch(r"\s*([^=\s]+)\s*(?:=\s*([1-9][0-9]{0,5})\s*)?", text)):
        raise InputError(
            f"--layer-split takes devices, each with an optional number of layers, such as "
            f"cuda:0=20,cpu; {text!r:.40} is not one"
        )
    return Share(read_device(match[1]), int(match[2]) if match[2] else None)


def read_device(name: str) -> torch.device:
    name = name.strip().lower()
    if name == "cpu":
        return torch.device("cpu")
    gpus = list_gpus(torch)
    if name == "auto":
        usable = next((gpu for gpu in gpus if not why_unusable(torch, gpu)), None)
        if not usable:
            warn_of_idle_gpu(torch)
        return torch.device(usable or "cpu")
    if (full := f"{name}:0" if name in GPU_KINDS else name) in gpus:
        if reason := why_unusable(torch, full):
            raise InputError(reason)
        return torch.device(full)
    wants_gpu = not gpus and name.startswith(GPU_KINDS)
    hint = ". A GPU needs its driver and its vendor's build of PyTorch" if wants_gpu else ""
    known = ", ".join(["cpu", *gpus])
    raise InputError(f"there is no device {name!r:.40}; PyTorch sees {known}{hint}")


def overflows_float16(model_type: str) -> bool:
    return _OVERFLOWING.fullmatch(model_type) is not None


def read_dtype(name: str | None, devices: list[torch.device], config: Any) -> torch.dtype:
    """By default float32 on the CPU, and on a GPU the 16-bit type in the model's `config`."""
    overflows = overflows_float16(config.model_type)
    if name in _DTYPES:
        if name == "float16" and overflows:
            _log.warning(f"{config.model_type} may overflow float16: use bfloat16 or float32")
        return _DTYPES[name]
    if all(device.type == "cpu" for device in devices):
        return torch.float32
    if all(map(platform.has_bfloat16, devices)):
        return torch.float16 if config.dtype == torch.float16 and not overflows else torch.bfloat16
    if not overflows:
        return torch.float16
    _log.warning(
        f"{config.model_type} runs in float32, in twice the memory, because it overflows float16 "
        "and this GPU has no bfloat16: a GGUF file of it needs less"
    )
    return torch.float32
