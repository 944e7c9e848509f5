"""The backend for Intel GPUs, and for Intel's CPU runtime."""

import os
from importlib.metadata import PackageNotFoundError, files
from typing import Any

from strata.errors import BackendError
from strata.kernels.device import Device

_BACK_ENDS = ("level_zero", "opencl")  # those that dpctl can build programs for
_DRIVERS = "OCL_ICD_FILENAMES"


class Sycl:
    def devices(self) -> list[str]:
        return [
            f"{device.name.strip()} ({device.backend.name}, driver {device.driver_version})"
            for device in usable_devices()
        ]

    def open(self, index: int | None) -> Device:
        devices, index = usable_devices(), index or 0
        if index >= len(devices):
            raise BackendError(f"there is no SYCL device {index}: this machine has {len(devices)}")
        from strata_sycl.device import SyclDevice
        from strata_sycl.queues import queues_for

        return SyclDevice(queues_for(devices[index], index))


def usable_devices() -> list[Any]:
    """Level Zero first, as in PyTorch; then OpenCL's GPUs, then CPUs."""
    _name_the_cpu_runtime()
    try:
        import dpctl
    except ImportError as error:
        raise BackendError("the sycl backend needs dpctl: pip install dpctl") from error
    found = [
        device
        for device in dpctl.get_devices()
        if device.backend.name in _BACK_ENDS
        and device.has_aspect_usm_device_allocations
        and device.has_aspect_usm_host_allocations
    ]
    if not found:
        raise BackendError(
            "no SYCL device answers: install Intel's GPU driver or, for the CPU,"
            " pip install intel-opencl-rt"
        )
    return sorted(found, key=lambda each: (_BACK_ENDS.index(each.backend.name), not each.is_gpu))


def _name_the_cpu_runtime() -> None:
    """Its wheel registers a path that does not exist. The loader reads this variable only once."""
    try:
        installed = files("intel-opencl-rt") or ()
    except PackageNotFoundError:
        return
    known = os.environ.get(_DRIVERS, "")
    for file in installed:
        if file.name == "libintelocl.so" and file.name not in known:
            path = os.path.normpath(file.locate())
            os.environ[_DRIVERS] = f"{known}{os.pathsep}{path}" if known else path


backend = Sycl()
