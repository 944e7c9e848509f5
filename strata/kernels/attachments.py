"""Brings edit tables, masks and probabilities within the kernels' reach."""

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.arrays import ITEM_BYTES, View, host_bits
from strata.kernels.batch import Batch, Records
from strata.kernels.device import Buffer, Device
from strata.kernels.edits import Edits

_ALIGNMENT = 16
_TOKENS_PER_INDEX = 32

Bytes = NDArray[np.uint8]


class Attachments:
    """Arrays on the device are read in place. The others are laid in one growing buffer.

    Records locate each by its distance from `base`. Where the device has addresses the base never
    moves, so a recorded launch survives the buffer's growth.
    """

    def __init__(self, device: Device, fixed: Buffer, vocab: int) -> None:
        self._device = device
        self._fixed = fixed
        self._vocab = vocab
        self._buffer = fixed
        self._capacity = 0
        self._size = 0
        self._copies: list[tuple[int, Bytes]] = []
        self._staged_exports: list[tuple[int, View]] = []

    @property
    def base(self) -> Buffer:
        return self._buffer if self._fixed.address is None else self._fixed

    def place(self, batch: Batch, stream: int | None) -> None:
        """Upload what the batch refers to, and write where it lies into the batch's records."""
        self._size, self._copies, self._staged_exports = 0, [], []
        if not (batch.edits or batch.masks or batch.probabilities or batch.exports):
            return
        staged = [
            ("edits_at", rows, self._stage(_table(edits, self._vocab)), 0)
            for rows, edits in batch.edits
        ]
        for field, arrays in (
            ("mask_at", batch.masks),
            ("probabilities_at", batch.probabilities),
            ("probabilities_at", batch.exports),
        ):
            for rows, view in arrays:
                if self._point_in_place(batch.records, field, rows, view):
                    continue
                start = self._stage(host_bits(view))
                staged.append((field, rows, start, view.shape[1] * ITEM_BYTES[view.dtype]))
                if arrays is batch.exports:
                    self._staged_exports.append((start, view))
        if staged:
            offset = self._upload(stream)
            for field, rows, start, row_bytes in staged:
                _point(batch.records, field, rows, offset + start, row_bytes)

    def return_exports(self, stream: int | None) -> None:
        """Copy out what the kernels wrote for host arrays."""
        if self._staged_exports:
            data = self._device.read(self._buffer, stream)
            for start, view in self._staged_exports:
                target = host_bits(view)
                target[:] = data[start : start + target.nbytes].view(np.float32).reshape(view.shape)

    def _point_in_place(self, records: Records, field: str, rows: slice, view: View) -> bool:
        borrowed = self._device.borrow(view) if view.strides[1] == 1 else None
        if borrowed is None or borrowed.address is None or self._fixed.address is None:
            return False
        row_bytes = view.strides[0] * ITEM_BYTES[view.dtype]
        _point(records, field, rows, borrowed.address - self._fixed.address, row_bytes)
        return True

    def _stage(self, array: NDArray[np.generic]) -> int:
        start = self._size
        self._copies.append((start, np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
        self._size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return start

    def _upload(self, stream: int | None) -> int:
        """Returns the buffer's distance from the base."""
        if self._size > self._capacity:
            self._device.read(self._fixed, stream)  # a launch may still be reading the old buffer
            self._capacity = self._size + self._size // 8
            self._buffer = self._device.allocate(self._capacity)
        data = np.zeros(self._size, np.uint8)
        for start, part in self._copies:
            data[start : start + len(part)] = part
        self._copies = []
        self._device.write(self._buffer, data, stream)
        return (self._buffer.address or 0) - (self._fixed.address or 0)


def _point(records: Records, field: str, rows: slice, start: int, row_bytes: int) -> None:
    records[field][rows] = start + row_bytes * np.arange(rows.stop - rows.start)


def _table(edits: Edits, vocab: int) -> NDArray[np.uint32]:
    """Pairs of words: `EditIndex` entries, then `Edit` entries, as source/logits.h reads them."""
    indexes = -(-vocab // _TOKENS_PER_INDEX)
    edited = np.zeros(indexes * _TOKENS_PER_INDEX, np.bool_)
    edited[edits.ids] = True
    bits = np.packbits(edited, bitorder="little").view(np.uint32)
    counts = np.bitwise_count(bits)

    table = np.empty((indexes + len(edits.ids), 2), np.uint32)
    table[:indexes, 0] = bits
    table[:indexes, 1] = indexes + counts.cumsum(dtype=np.uint32) - counts
    table[indexes:, 0] = edits.biases.view(np.uint32)
    in_chunk = edits.ids.astype(np.uint32) & recipe.CHUNK - 1
    table[indexes:, 1] = edits.history * recipe.CHUNK + in_chunk
    return table
