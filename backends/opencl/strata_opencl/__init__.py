"""The backend for any OpenCL device."""

import os
from typing import Any

from strata.errors import BackendError
from strata.kernels.device import Device

# A damaged entry in pyopencl's cache or in PoCL's ends the process, so ours stands in for both.
_OTHER_CACHES_OFF = {
    "PYOPENCL_NO_CACHE": "1",
    "POCL_KERNEL_CACHE": "0",
    "POCL_WORK_GROUP_SPECIALIZATION": "0",  # or it would compile again at every first launch
}


class Opencl:
    def devices(self) -> list[str]:
        return [
            f"{device.name.strip()} ({device.platform.name}, driver {device.driver_version})"
            for device in usable_devices()
        ]

    def open(self, index: int | None) -> Device:
        devices, index = usable_devices(), index or 0
        if index >= len(devices):
            raise BackendError(
                f"there is no OpenCL device {index}: this machine has {len(devices)}"
            )
        from strata_opencl.device import OpenclDevice

        return OpenclDevice(devices[index])


def usable_devices() -> list[Any]:
    """The best first: GPUs before CPUs, and the larger of two GPUs."""
    for variable, value in _OTHER_CACHES_OFF.items():
        os.environ.setdefault(variable, value)
    try:
        import pyopencl as cl
    except ImportError as error:
        raise BackendError("the opencl backend needs pyopencl: pip install pyopencl") from error
    if choice := os.environ.get("PYOPENCL_CTX"):
        try:
            return list(cl.choose_devices(interactive=False))
        except (cl.Error, RuntimeError) as error:
            raise BackendError(f"PYOPENCL_CTX={choice} names no OpenCL device: {error}") from error
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.LogicError:  # the loader knows no driver
        found = []
    if not (
        found := [device for device in found if device.available and device.compiler_available]
    ):
        raise BackendError(
            "no OpenCL device answers: install your GPU's OpenCL driver or, for the CPU,"
            " pip install 'pyopencl[pocl]'"
        )
    return sorted(
        found, key=lambda each: (each.type == cl.device_type.CPU, -each.max_compute_units)
    )


backend = Opencl()
