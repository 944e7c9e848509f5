"""A GPU through CuPy: NVIDIA's as it stands, and AMD's with another dialect."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from cupy_backends.cuda.api import driver
from numpy.typing import NDArray

from strata.errors import BackendError
from strata.kernels.device import Array, View
from strata_cuda.overlap import can_overlap, overlapping_launch

_WORD_BYTES = 8


@dataclass(slots=True)
class CupyBuffer:
    address: int
    memory: Any = None
    """What frees it, unless it is borrowed."""
    nbytes: int = 0
    on_host: NDArray[np.uint8] | None = None


class CupyDevice:
    flat_memory = True

    def __init__(self, index: int, dialect: Any) -> None:
        """`dialect` is the `Dialect` that opens this device."""
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.location = f"{dialect.kind}:{index}"
        self.prelude = dialect.prelude
        self.max_threads: int = properties["maxThreadsPerBlock"]
        self.capturable = dialect.capturable
        self._dialect = dialect
        self._index = index
        self._overlaps = not runtime.is_hip and can_overlap(
            properties["major"], runtime.driverGetVersion()
        )

    def compile(self, source: str, names: Sequence[str]) -> list[Any]:
        """CuPy keeps the result on disk, written whole and with a checksum."""
        try:
            with self._current():
                module = cupy.RawModule(code=source, options=self._dialect.options)
                return [module.get_function(name).kernel for name in names]
        except (cupy.cuda.compiler.CompileException, RuntimeError, OSError) as error:
            advice = self._dialect.install
            raise BackendError(f"CuPy cannot compile the kernels; try {advice}\n{error}") from error

    def allocate(self, nbytes: int, *, mapped: bool = False) -> CupyBuffer:
        with self._current():
            if not mapped:
                # Outside CuPy's pool, which would hand a freed block to another stream at once.
                memory = cupy.cuda.Memory(nbytes)
                return CupyBuffer(memory.ptr, memory, nbytes)
            pinned = cupy.cuda.PinnedMemory(nbytes, self._dialect.mapped_flags)
        # With unified addressing, the host's pointer is the device's too.
        on_host = np.frombuffer(cupy.cuda.PinnedMemoryPointer(pinned, 0), np.uint8, nbytes)
        return CupyBuffer(pinned.ptr, pinned, nbytes, on_host)

    def borrow(self, view: View) -> CupyBuffer | None:
        return CupyBuffer(view.address) if view.device == self.location else None

    def as_array(self, buffer: Any, shape: tuple[int, int], dtype: str) -> Array:
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(buffer.memory, 0))

    def write(self, buffer: Any, data: NDArray[np.uint8], stream: int | None) -> None:
        # A copy from pageable memory is staged before the call returns.
        copy = (buffer.address, _address(data), len(data), runtime.memcpyHostToDevice)
        self._call(runtime.memcpyAsync, *copy, stream or 0)

    def launch(
        self,
        kernel: Any,
        blocks: tuple[int, int],
        threads: int,
        arguments: Sequence[Any],
        stream: int | None,
    ) -> None:
        self.prepare(kernel, blocks, threads, arguments, overlap=False)(stream)

    def prepare(
        self,
        kernel: Any,
        blocks: tuple[int, int],
        threads: int,
        arguments: Sequence[Any],
        overlap: bool,
    ) -> Callable[[int | None], None]:
        """CuPy's own call converts each argument anew, which takes longer than the kernels do."""
        # A launch takes a pointer to each 64-bit argument. The arguments follow the pointers.
        values = [each if type(each) is int else each.address for each in arguments]
        words = (ctypes.c_int64 * (2 * len(values)))()
        first = ctypes.addressof(words) + _WORD_BYTES * len(values)
        words[:] = [*range(first, first + _WORD_BYTES * len(values), _WORD_BYTES), *values]
        if overlap and self._overlaps:
            return partial(self._call, overlapping_launch(kernel.ptr, blocks, threads, words))
        call, head = self._call, (driver.launchKernel, kernel.ptr, *blocks, 1, threads, 1, 1, 0)
        return lambda stream: call(*head, stream or 0, ctypes.addressof(words), 0)

    def read(self, buffer: Any, stream: int | None) -> NDArray[np.uint8]:
        self._call(runtime.streamSynchronize, stream or 0)
        data: NDArray[np.uint8] | None = buffer.on_host
        if data is None:
            data = np.empty(buffer.nbytes, np.uint8)
            copy = (data.ctypes.data, buffer.address, len(data), runtime.memcpyDeviceToHost)
            self._call(runtime.memcpy, *copy)
        return data

    def read_later(self, buffer: Any, stream: int | None) -> Callable[[], NDArray[np.uint8]]:
        with self._current():
            event = cupy.cuda.Event(disable_timing=True)
        self._call(runtime.eventRecord, event.ptr, stream or 0)

        def read() -> NDArray[np.uint8]:
            self._call(runtime.eventSynchronize, event.ptr)
            data: NDArray[np.uint8] = buffer.on_host
            return data

        return read

    def _call(self, function: Callable[..., object], *arguments: int | None) -> None:
        """On this device, whichever one the thread has chosen."""
        if runtime.getDevice() == self._index and (runtime.is_hip or driver.ctxGetCurrent()):
            function(*arguments)
            return
        with self._current():
            runtime.memGetInfo()  # a new thread has no context until the runtime needs one
            function(*arguments)

    def _current(self) -> Any:
        return cupy.cuda.Device(self._index)


def _address(data: NDArray[np.uint8]) -> int:
    """NumPy's own `ctypes` attribute takes several times longer."""
    if not data.flags.writeable:
        return data.ctypes.data
    return ctypes.addressof(ctypes.c_char.from_buffer(data.data))
