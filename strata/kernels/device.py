"""What a vendor's package provides. It moves bytes, compiles and launches, and holds no policy.

A package offers a `Vendor` under the entry-point group `strata.backends`. This is the only module
of the kernels that it imports. A method that a later release adds to `Device` is optional.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from strata.kernels.arrays import HOST as HOST
from strata.kernels.arrays import ITEM_BYTES as ITEM_BYTES
from strata.kernels.arrays import View
from strata.kernels.cache import cached as cached
from strata.kernels.dlpack import relocate as relocate
from strata.kernels.window import Array

# The other names that are passed on above serve Strata's own backends, and may change.
__all__ = ["Array", "Buffer", "Device", "Vendor", "View"]


class Buffer(Protocol):
    """Memory that kernels can reach. It is freed with the last reference to it."""

    @property
    def address(self) -> int | None:
        """None on a device that does not show its pointers."""


class Device(Protocol):
    """A `stream` is the vendor's handle; None or 0 is the default. Work on one runs in order.

    Three members are optional:

    - `flat_memory: bool` says that a kernel may reach one allocation through a pointer to another,
      so that masks and probabilities are read in place. It defaults to `capturable`, which needs
      it. Without it a kernel stays inside the buffers that it is passed, as Intel's GPUs require.
    - `prepare(kernel, blocks, threads, arguments, overlap)` returns a function of a stream that
      does what `launch` would, for a device on which converting the arguments takes long. With
      `overlap` the kernel may start before the last has ended, if the prelude lets it wait.
    - `read_later(buffer, stream)` returns a function that does what `read` would for a mapped
      buffer, but waits only for what is queued by now. With it, the engine queues the next forward
      pass before it reads this one's picks.
    """

    name: str
    """The device as its driver names it."""
    location: str
    """As in `View.device`."""
    prelude: str
    """The dialect's macros: source/collectives.h lists them."""
    max_threads: int
    """The most threads that a block should have. Under 32 means 1, which suits a CPU."""
    capturable: bool

    def __hash__(self) -> int:
        """Compiled kernels are kept by device. Any class's default hash will do."""

    def compile(self, source: str, names: Sequence[str]) -> Sequence[Any]:
        """The kernels of these names."""

    def allocate(self, nbytes: int, *, mapped: bool = False) -> Buffer:
        """Aligned to 16 bytes. Mapped memory lies on the host, where kernels write to it."""

    def borrow(self, view: View) -> Buffer | None:
        """The caller's memory from its first element on, or None if it has to be copied."""

    def as_array(self, buffer: Buffer, shape: tuple[int, int], dtype: str) -> Array:
        """The buffer as an array of the vendor's library."""

    def write(self, buffer: Buffer, data: NDArray[np.uint8], stream: int | None) -> None:
        """Queue a copy to the buffer's start. `data` may change as soon as this returns."""

    def launch(
        self,
        kernel: Any,
        blocks: tuple[int, int],
        threads: int,
        arguments: Sequence[Buffer | int],
        stream: int | None,
    ) -> None:
        """Queue a kernel. Every integer argument is a signed 64-bit one."""

    def read(self, buffer: Buffer, stream: int | None) -> NDArray[np.uint8]:
        """Wait for the stream. The bytes may change with the next launch."""


class Vendor(Protocol):
    """Both calls raise `BackendError`, with the command that mends it, if there is no device."""

    def devices(self) -> Sequence[str]:
        """A description of each device, in the order of their indexes."""

    def open(self, index: int | None) -> Device:
        """That device, or the best one."""
