"""Puts guard regions round every buffer of a device."""

import numpy as np

from strata.kernels.arrays import View

_GUARD_BYTES = 4096  # OpenCL wants a sub-buffer well aligned
_POISON = 0xFF  # NaN, a flagged chunk and a wild index all at once, should a kernel read it


class Fenced:
    """The device itself, but for how it allocates."""

    def __init__(self, device):
        self._device = device
        self._fences = {}

    def __getattr__(self, name):
        return getattr(self._device, name)

    # Equal to the device itself, so that the two share compiled kernels.
    def __eq__(self, other):
        return other == self._device

    def __hash__(self):
        return hash(self._device)

    def allocate(self, nbytes, *, mapped=False):
        whole = self._poisoned(nbytes + 2 * _GUARD_BYTES, mapped)
        if whole.address is None:
            inner = type(whole)(whole.memory.get_sub_region(_GUARD_BYTES, nbytes))
        else:
            start = whole.address + _GUARD_BYTES
            inner = self.borrow(
                View(start, (1, nbytes // 2), (0, 1), "float16", self.location, whole)
            )
        self._fences[id(inner)] = whole, _GUARD_BYTES, inner
        return inner

    def as_array(self, buffer, shape, dtype):
        """In a buffer of its own, since only whole rows can be sliced off an array."""
        rows, row_bytes = shape[0] + 2, shape[1] * np.dtype(dtype).itemsize
        whole = self._poisoned(rows * row_bytes, mapped=False)
        self._fences[id(whole)] = whole, row_bytes, whole
        return self._device.as_array(whole, (rows, shape[1]), dtype)[1:-1]

    def read(self, buffer, stream):
        whole, guard, _ = self._fences[id(buffer)]
        return self._device.read(whole, stream)[guard:-guard]

    def breaches(self):
        """The size of each buffer whose guard regions were written to. All are then let go."""
        fences, self._fences = self._fences.values(), {}
        contents = [(self._device.read(whole, None), guard) for whole, guard, _ in fences]
        return [
            len(data) - 2 * guard
            for data, guard in contents
            if (data[:guard] != _POISON).any() or (data[-guard:] != _POISON).any()
        ]

    def _poisoned(self, nbytes, mapped):
        whole = self._device.allocate(nbytes, mapped=mapped)
        self._device.write(whole, np.full(nbytes, _POISON, np.uint8), None)
        return whole
