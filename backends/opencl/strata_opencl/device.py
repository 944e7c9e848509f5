"""Any OpenCL device, through pyopencl."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

from strata.kernels.device import Array, View


@dataclass(frozen=True)
class OpenclBuffer:
    memory: Any
    address: None = None


class OpenclDevice:
    prelude = (files("strata_opencl") / "prelude.h").read_text("utf-8")
    location = "opencl"
    capturable = False

    def __init__(self, device: Any) -> None:
        self.name: str = device.name.strip()
        on_cpu = device.type & cl.device_type.CPU
        self.max_threads: int = min(device.max_work_group_size, 1 if on_cpu else 256)
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)

    def compile(self, source: str, names: Sequence[str]) -> list[Any]:
        program = cl.Program(self._context, source).build()
        return [cl.Kernel(program, name) for name in names]

    def allocate(self, nbytes: int, *, mapped: bool = False) -> OpenclBuffer:
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if mapped else 0)
        return OpenclBuffer(cl.Buffer(self._context, flags, nbytes))

    def borrow(self, view: View) -> None:
        return None

    def as_array(self, buffer: Any, shape: tuple[int, int], dtype: str) -> Array:
        return pyopencl.array.Array(self._queue, shape, dtype, data=buffer.memory)

    def write(self, buffer: Any, data: NDArray[np.uint8], stream: int | None) -> None:
        cl.enqueue_copy(self._queue, buffer.memory, data)

    def launch(
        self,
        kernel: Any,
        blocks: tuple[int, int],
        threads: int,
        arguments: Sequence[Any],
        stream: int | None,
    ) -> None:
        values = [np.int64(a) if isinstance(a, int) else a.memory for a in arguments]
        kernel(self._queue, (blocks[0] * threads, blocks[1]), (threads, 1), *values)

    def read(self, buffer: Any, stream: int | None) -> NDArray[np.uint8]:
        data = np.empty(buffer.memory.size, np.uint8)
        cl.enqueue_copy(self._queue, data, buffer.memory)
        return data
