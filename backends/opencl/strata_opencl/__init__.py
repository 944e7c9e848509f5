"""The backend for any OpenCL device."""

from typing import Any

from strata.errors import BackendError
from strata.kernels.device import Device


class Opencl:
    def devices(self) -> list[str]:
        return [device.name.strip() for device in _devices()]

    def open(self, index: int | None) -> Device:
        device = _devices()[index or 0]
        from strata_opencl.device import OpenclDevice

        return OpenclDevice(device)


def _devices() -> list[Any]:
    try:
        import pyopencl as cl
    except ImportError as error:
        raise BackendError("the opencl backend needs pyopencl: pip install pyopencl") from error
    return [device for platform in cl.get_platforms() for device in platform.get_devices()]


backend = Opencl()
