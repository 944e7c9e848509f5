"""The GPUs that are plugged in, whatever is installed, and whether PyTorch can use them."""

import ctypes
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

log = logging.getLogger("strata")

PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_FILES = ("nvidiactl", "kfd", "dxg")
_GPU_CLASSES = (0x03, 0x12)  # display controllers, and accelerators with no display
_DISPLAY_CLASS, _PRESENT_IN_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}", 0x300  # Windows'
_REINSTALL = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl"
GPU_KINDS = ("cuda", "xpu")  # PyTorch's ROCm build calls its devices `cuda` too


@dataclass(frozen=True)
class Maker:
    name: str
    build: str
    """Of PyTorch."""
    wheels: str
    families: tuple[int, ...] = ()
    """The high bytes of the PCI ids that PyTorch supports, if not all."""


_MAKERS = {
    0x10DE: Maker("NVIDIA", "CUDA", "cu130"),
    0x1002: Maker("AMD", "ROCm", "rocm7.2"),
    0x8086: Maker("Intel", "XPU", "xpu", (0x0B, 0x56, 0x64, 0x7D, 0xB0, 0xE2)),  # Max and Arc
}


def gpu_makers() -> list[Maker]:
    """Of the cards that Linux or Windows lists, which they do without the maker's driver."""
    found = {
        vendor
        for vendor, model in (_windows_cards() if sys.platform == "win32" else _linux_cards())
        if vendor in _MAKERS and model >> 8 in (_MAKERS[vendor].families or range(256))
    }
    return [maker for vendor, maker in _MAKERS.items() if vendor in found]


def may_have_gpu() -> bool:
    """Without importing PyTorch. WSL and some containers list no card, but have its device file."""
    return bool(gpu_makers()) or any(Path("/dev", name).exists() for name in _DEVICE_FILES)


def _linux_cards() -> Iterator[tuple[int, int]]:
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            kind, vendor, model = (
                int((device / name).read_text(), 16) for name in ("class", "vendor", "device")
            )
            if kind >> 16 in _GPU_CLASSES:
                yield vendor, model


def _windows_cards() -> Iterator[tuple[int, int]]:
    names = ctypes.create_unicode_buffer(2**14)  # one after another, each with its null
    list_devices = ctypes.CDLL("cfgmgr32").CM_Get_Device_ID_ListW
    list_devices(_DISPLAY_CLASS, names, len(names), _PRESENT_IN_CLASS)  # a failure lists none
    for vendor, model in re.findall(r"VEN_(\w{4})&DEV_(\w{4})", "".join(names[:]).upper()):
        yield int(vendor, 16), int(model, 16)


def torch_build(torch: Any) -> str:
    versions = {"ROCm": "hip", "CUDA": "cuda", "XPU": "xpu"}
    return next((build for build, key in versions.items() if getattr(torch.version, key)), "CPU")


def gist(error: BaseException) -> str:
    """An error in one short line. A compiler's says where first and what last."""
    while error.__cause__ and type(error).__name__ == "CompilationError":
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {text.strip().partition(chr(10))[0]:.200}"


def list_gpus(torch: Any) -> list[str]:
    """Those that PyTorch counts, which it does without starting them."""
    with warnings.catch_warnings(action="ignore"):
        counts = {kind: getattr(torch, kind).device_count() for kind in GPU_KINDS}
    return [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]


def why_unusable(torch: Any, gpu: str) -> str | None:
    """Runs one kernel on a GPU that PyTorch counts. If that fails: why, and the fix."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=gpu).item()
    except (RuntimeError, AssertionError) as error:
        build, text = torch_build(torch), str(error)
        if "out of memory" in text:
            fix = "stop the programs that fill it"
        elif build == "CUDA" and "driver" in text:
            fix = f"update NVIDIA's driver to one for CUDA {torch.version.cuda}"
            if not torch.version.cuda.startswith("12."):
                fix += f", or {_REINSTALL}/cu126 (cu128 for an RTX 50)"
        elif build == "CUDA":
            fix = f"{_REINSTALL}/cu126 for a card before RTX 20, or /cu130 for a newer one"
        else:
            fix = f"update its driver, and see that PyTorch's {build} build supports this card"
        return f"PyTorch {torch.__version__} cannot use {gpu} ({gist(error)}): {fix}"
    return None


def torch_mismatch(torch: Any) -> str | None:
    """Why PyTorch uses none of the GPUs here, and the fix; None if there is nothing to mend."""
    if gpus := list_gpus(torch):
        reasons = [why_unusable(torch, gpu) for gpu in gpus]
        return reasons[0] if all(reasons) else None
    makers, build = gpu_makers(), torch_build(torch)
    if not makers:
        return None
    maker = next((each for each in makers if each.build == build), makers[0])
    if maker.build == build:
        return (
            f"PyTorch's {build} build finds no {maker.name} GPU, though one is plugged in:"
            " install or update its driver, and let this user or container reach the card"
        )
    fix = f"{_REINSTALL}/{maker.wheels}"
    if maker.name == "AMD" and sys.platform == "win32":
        fix = "install AMD's own build of PyTorch for Windows, from rocm.docs.amd.com"
    return f"there is an {maker.name} GPU, but PyTorch is the {build} build: {fix}"


@cache
def warn_of_idle_gpu(torch: Any) -> None:
    """For where `auto` ends on the CPU."""
    if mismatch := torch_mismatch(torch):
        log.warning("running on the CPU: %s", mismatch)
