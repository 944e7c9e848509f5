"""A SYCL device, through dpctl. Work follows PyTorch's current stream, never a given handle."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import dpctl
import dpctl.memory
import dpctl.program
import numpy as np
from numpy.typing import NDArray

from strata.errors import BackendError
from strata.kernels.device import Array, View
from strata_opencl import dialect
from strata_sycl.array import UsmArray, address_of
from strata_sycl.queues import Queues
from strata_sycl.spirv import spirv

_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class UsmBuffer:
    address: int
    memory: Any


class SyclDevice:
    capturable = False

    def __init__(self, queues: Queues) -> None:
        device = queues.latest.sycl_device
        self.name: str = device.name.strip()
        self.location = f"xpu:{device.get_device_id()}"
        self.prelude = dialect.prelude(device.sub_group_sizes if "Intel" in device.vendor else ())
        self.max_threads = dialect.max_threads(device.max_work_group_size, on_cpu=device.is_cpu)
        self.takes_source: bool = device.backend == dpctl.backend_type.opencl
        self._queues = queues

    def compile(self, source: str, names: Sequence[str]) -> list[Any]:
        queue = self._queues.latest
        try:
            if self.takes_source:
                program = dpctl.program.create_program_from_source(queue, source)
            else:
                program = dpctl.program.create_program_from_spirv(queue, spirv(source))
        except dpctl.program.SyclProgramCompilationError as error:
            raise BackendError(
                f"{self.name} cannot compile the kernels: DPCTL_VERBOSITY=error shows more"
            ) from error
        # dpctl hands out a kernel of any name, which then crashes when it is submitted.
        if missing := [name for name in names if not program.has_sycl_kernel(name)]:
            raise BackendError(f"the program that {self.name} compiled has no {missing[0]}")
        return [program.get_sycl_kernel(name) for name in names]

    def allocate(self, nbytes: int, *, mapped: bool = False) -> UsmBuffer:
        kind = dpctl.memory.MemoryUSMHost if mapped else dpctl.memory.MemoryUSMDevice
        memory = kind(nbytes, alignment=_ALIGNMENT, queue=self._queues.latest)
        return UsmBuffer(address_of(memory), memory)

    def borrow(self, view: View) -> UsmBuffer | None:
        """The runtime says whose memory it is: libraries number their devices differently."""
        if not view.device.startswith("xpu"):
            return None
        queue = self._queues.latest
        try:
            memory = _first_byte(view, queue)
        except ValueError:  # of another context, which the next call would abort on
            return None
        context = queue.sycl_context
        if context.device_count > 1 and _first_byte(view, context).sycl_device != queue.sycl_device:
            return None
        return UsmBuffer(view.address, memory)

    def as_array(self, buffer: Any, shape: tuple[int, int], dtype: str) -> Array:
        return UsmArray.over(buffer.memory, shape, dtype, lambda: self.read(buffer, None))

    def write(self, buffer: Any, data: NDArray[np.uint8], stream: int | None) -> None:
        copy = data.copy()
        self._queues.submit(
            lambda queue: queue.memcpy_async(buffer.memory, copy, len(copy)), (buffer, copy)
        )

    def launch(
        self,
        kernel: Any,
        blocks: tuple[int, int],
        threads: int,
        arguments: Sequence[Any],
        stream: int | None,
    ) -> None:
        values = [ctypes.c_int64(a) if isinstance(a, int) else a.memory for a in arguments]
        grid, block = [blocks[1], blocks[0] * threads], [1, threads]  # SYCL's last axis is x
        try:
            self._queues.submit(
                lambda queue: queue.submit_async(kernel, values, grid, block), values
            )
        except dpctl.SyclKernelSubmitError as error:
            raise BackendError(f"{self.name} cannot run the kernels: {error}") from error

    def read(self, buffer: Any, stream: int | None) -> NDArray[np.uint8]:
        self._queues.wait()
        if isinstance(buffer.memory, dpctl.memory.MemoryUSMHost):
            return np.frombuffer(buffer.memory, np.uint8)
        return np.asarray(buffer.memory.copy_to_host())


def _first_byte(view: View, place: Any) -> Any:
    """Given a queue dpctl checks the pointer; given a context it finds the pointer's device."""
    layout = {"version": 1, "data": (view.address, True), "shape": (1,), "typestr": "|u1"}
    owner = SimpleNamespace(__sycl_usm_array_interface__=layout | {"syclobj": place}, view=view)
    return dpctl.memory.as_usm_memory(owner)
