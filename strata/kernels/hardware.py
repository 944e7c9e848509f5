"""The GPUs that are plugged in, whatever is installed, and whether PyTorch can use them."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

log = logging.getLogger("strata")

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GPU_CLASSES = (0x03, 0x12)  # display controllers, and accelerators with no display
_WHEELS = "https://download.pytorch.org/whl"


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
    """Linux lists the cards even where they have no driver. Other systems give none."""
    found = set()
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            kind, vendor, model = (
                int((device / name).read_text(), 16) for name in ("class", "vendor", "device")
            )
            maker = _MAKERS.get(vendor)
            if (
                maker
                and kind >> 16 in _GPU_CLASSES
                and model >> 8 in (maker.families or range(256))
            ):
                found.add(maker)
    return [maker for maker in _MAKERS.values() if maker in found]


def torch_build(torch: Any) -> str:
    versions = {"ROCm": "hip", "CUDA": "cuda", "XPU": "xpu"}
    return next((build for build, key in versions.items() if getattr(torch.version, key)), "CPU")


def torch_mismatch(torch: Any) -> str | None:
    """Why PyTorch uses none of the GPUs here, and the fix; None if there is nothing to mend."""
    makers, build = gpu_makers(), torch_build(torch)
    if not makers or torch.cuda.device_count() or torch.xpu.device_count():
        return None
    maker = next((each for each in makers if each.build == build), makers[0])
    if maker.build == build:
        return (
            f"PyTorch's {build} build finds no {maker.name} GPU, though one is plugged in:"
            " install or update its driver, and let this user or container reach the card"
        )
    return (
        f"there is an {maker.name} GPU, but PyTorch is the {build} build:"
        f" pip install --force-reinstall torch --index-url {_WHEELS}/{maker.wheels}"
    )


@cache
def warn_of_idle_gpu(torch: Any) -> None:
    """For where `auto` ends on the CPU."""
    if mismatch := torch_mismatch(torch):
        log.warning("running on the CPU: %s", mismatch)
