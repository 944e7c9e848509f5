"""A GPU through CuPy: NVIDIA's as it stands, and AMD's with another dialect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.errors import BackendError
from strata.kernels.device import Array, View
from strata_cuda.dialect import Dialect


@dataclass(slots=True)
class CupyBuffer:
    address: int
    memory: Any = None
    """What frees it, unless it is borrowed."""
    nbytes: int = 0
    on_host: NDArray[np.uint8] | None = None


class CupyDevice:
    def __init__(self, index: int, dialect: Dialect) -> None:
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.location = f"{dialect.kind}:{index}"
        self.prelude = dialect.prelude
        self.max_threads: int = properties["maxThreadsPerBlock"]
        self.capturable = dialect.capturable
        self._dialect = dialect
        self._index = index
        self._streams: dict[int, Any] = {0: cupy.cuda.Stream.null}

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
        with self._current():
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(buffer.address, data.ctypes.data, len(data), kind, stream or 0)

    def launch(
        self,
        kernel: Any,
        blocks: tuple[int, int],
        threads: int,
        arguments: Sequence[Any],
        stream: int | None,
    ) -> None:
        # CuPy passes a Python int as 64 bits, which serves for pointers too.
        values = tuple([a if isinstance(a, int) else a.address for a in arguments])
        with self._current():
            kernel(blocks, (threads,), values, stream=self._stream(stream or 0))

    def read(self, buffer: Any, stream: int | None) -> NDArray[np.uint8]:
        with self._current():
            runtime.streamSynchronize(stream or 0)
            if buffer.on_host is not None:
                return np.asarray(buffer.on_host)
            data = np.empty(buffer.nbytes, np.uint8)
            runtime.memcpy(data.ctypes.data, buffer.address, len(data), runtime.memcpyDeviceToHost)
        return data

    def _current(self) -> Any:
        return cupy.cuda.Device(self._index)

    def _stream(self, handle: int) -> Any:
        if handle not in self._streams:
            self._streams[handle] = cupy.cuda.Stream.from_external(_Handle(handle))
        return self._streams[handle]


@dataclass(frozen=True)
class _Handle:
    """A bare stream handle in the form that CuPy accepts from other libraries."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
