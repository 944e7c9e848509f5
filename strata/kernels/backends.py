"""Finds backends by name, and chooses one for the device that holds the logits."""

import logging
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from strata.errors import BackendError, InputError
from strata.kernels.arrays import HOST
from strata.kernels.device import Device, Vendor
from strata.kernels.picker import Picker
from strata.kernels.reference.picker import NumpyPicker

log = logging.getLogger("strata")

AUTO = "auto"
REFERENCE = "numpy"
_NATIVE_BACKENDS = {"cuda": "cuda", "hip": "hip", "xpu": "sycl"}


@dataclass(frozen=True)
class Backend:
    name: str
    device: Device | None = None
    expects_copies: bool = False
    """Whether it was chosen for logits on the host, so that their copy is worth no warning."""

    def picker(self, *, vocab: int, max_rows: int, guard: bool = True) -> Picker:
        if self.device is None:
            return NumpyPicker(vocab, max_rows, guard)
        from strata.kernels.launcher import DevicePicker

        picker = DevicePicker(self.name, self.device, vocab, max_rows, guard)
        picker.expects_copies = self.expects_copies
        return picker


def backend_names() -> list[str]:
    return [REFERENCE, *sorted(_entry_points())]


def load_vendor(name: str) -> Vendor:
    if name not in _entry_points():
        known = ", ".join([AUTO, *backend_names()])
        raise InputError(
            f"backend (--backend, STRATA_BACKEND) must be one of {known}, not {name!r}"
        )
    vendor: Vendor = _entry_points()[name].load()
    return vendor


@cache
def open_backend(name: str = AUTO, device: str = HOST) -> Backend:
    """The backend for logits on `device`. One that is asked for by name never falls back."""
    native, index = _native_backend(device)
    if name == AUTO:
        return _native_or_reference(native, device)
    if name == REFERENCE:
        return Backend(REFERENCE)
    return Backend(name, load_vendor(name).open(index if name == native else None))


def backend_beside(gpu: str) -> Backend:
    """For logits that a GPU has handed to the host. The way back is quicker than NumPy is."""
    try:
        return replace(open_backend(_native_backend(gpu)[0], gpu), expects_copies=True)
    except BackendError:  # its package is optional, and NumPy costs under a millisecond
        return Backend(REFERENCE)


def _native_backend(device: str) -> tuple[str, int | None]:
    kind, _, index = device.partition(":")
    if kind == "cuda" and (torch := sys.modules.get("torch")) and torch.version.hip:
        kind = "hip"  # PyTorch for ROCm calls its devices cuda
    return _NATIVE_BACKENDS.get(kind, REFERENCE), int(index) if index else None


def _native_or_reference(native: str, device: str) -> Backend:
    try:
        return open_backend(native, device)
    except BackendError as error:
        log.warning("sampling on the CPU, which is slower: %s", error)
        return Backend(REFERENCE)


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="strata.backends")}
