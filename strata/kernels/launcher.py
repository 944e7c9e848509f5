"""Runs the kernel source on any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import program, recipe
from strata.kernels.arrays import View
from strata.kernels.attachments import Attachments
from strata.kernels.batch import RECORD_BYTES, WORD_BYTES, Batch
from strata.kernels.buffers import Growing, has_flat_memory, prepare
from strata.kernels.device import Buffer, Device
from strata.kernels.picker import SCORES, Launch, Picker, Result, Results
from strata.kernels.program import Shape
from strata.kernels.tables import Tables
from strata.kernels.window import Array

_MAX_GRID_ROWS = 65535
_SUMMARY_BYTES = _MASS_BYTES = _RANK_BYTES = 8
_COUNTERS = 3  # of a row: see `Counters` in source/picking.h
_COMMON_BINS = 3 << program.BIN_BITS  # and `CommonBins` there
_KEPT_LAUNCHES = 64
_LINES = len(Result)
_INT = np.dtype(np.int32)


class DevicePicker(Picker):
    def __init__(
        self,
        backend: str,
        device: Device,
        vocab: int,
        max_rows: int,
        guard: bool,
        shape: Shape | None = None,
    ) -> None:
        super().__init__(backend, vocab, max_rows, guard)
        self.capturable = device.capturable
        self._read_later = getattr(device, "read_later", None)
        self.marks = self._read_later is not None
        self._marked: Callable[[], NDArray[np.uint8]] | None = None
        self._device = device
        self._is_flat = has_flat_memory(device)
        self._shape = shape = shape or Shape.fitting(device.max_threads)
        self._chunks = chunks = -(-vocab // recipe.CHUNK)

        # Words, notes for the tables, then records: most calls need only a short copy to the start.
        self._notes_at, self._records_at = max_rows * WORD_BYTES, 2 * max_rows * WORD_BYTES
        self._written = bytearray(self._records_at + max_rows * RECORD_BYTES)
        self._orders = self._zeroed(len(self._written))
        self._written_array = np.frombuffer(self._written, np.uint8)
        self._written_on: int | None = None

        crewed = shape.crewed_rows(max_rows)
        counters = max_rows * _COUNTERS + crewed * _COMMON_BINS
        self._counters = self._zeroed(counters * _INT.itemsize)
        self._summaries = device.allocate(2 * max_rows * chunks * _SUMMARY_BYTES)
        lists = crewed * shape.list_size * _RANK_BYTES
        self._scratch = device.allocate(max_rows * chunks * _MASS_BYTES + lists)
        self._results = self._zeroed(_LINES * max_rows * _INT.itemsize)
        # Each row's scores, and then the lines of the results.
        row_bytes = SCORES.size + _LINES * _INT.itemsize
        self._host_results = device.allocate(max_rows * row_bytes, mapped=True)
        self._attachments = Attachments(device, self._counters)
        self._tables = Tables(device, self._counters, vocab, shape)
        self._copy = Growing(device, self._counters)
        device.read(self._host_results, None)  # the zeroes are there before any other stream runs

        self._launches: dict[object, list[Launch]] = {}
        self._in_use: View | None = None

    @cached_property
    def device_results(self) -> Array:
        return self._device.as_array(self._results, (_LINES, self.max_rows), "int32")

    def new_probabilities(self, rows: int) -> Array:
        if not self._is_flat:
            return super().new_probabilities(rows)
        buffer = self._device.allocate(rows * self.vocab * _INT.itemsize)
        return self._device.as_array(buffer, (rows, self.vocab), "float32")

    def mark(self) -> None:
        assert self._read_later
        self._marked = self._read_later(self._host_results, self.stream)

    def scan_ahead(self, logits: View, stream: int) -> Launch | None:
        launches = self._launches.get(_place(logits), [])
        if len(launches) != len(program.KERNELS) or stream != self._written_on:
            return None
        if self._tables.news:  # the scan reads the histories
            self.load_batch(self.batch, stream)
        scan, pick = launches
        self._in_use = logits
        scan(stream)
        return pick

    def _upload(self, batch: Batch) -> None:
        written, stream, words = self._written, self.stream, batch.words
        end = 0 if written.startswith(words) else len(words)
        if batch is not self.batch or stream != self._written_on:
            if batch.biases or batch.histories or batch.counted_histories:
                self._tables.place(batch, stream)
            self._attachments.place(batch, stream)
            # Rows that the last batch used and this one does not become padding again.
            data, first = batch.data.ljust(len(self.batch.data), b"\0"), self._records_at
            if stream != self._written_on or not written.startswith(data, first):
                end = first + len(data)
                written[first:end], self._written_on = data, stream
        notes = self._tables.take_news() if self._tables.news else b""
        if len(notes) > self._records_at - self._notes_at:
            self._tables.send(np.frombuffer(notes, np.uint8), stream)
            notes = b""
        elif notes:
            written[self._notes_at : self._notes_at + len(notes)] = notes
            end = max(end, self._notes_at + len(notes))
        if end:  # a copy takes microseconds, and a greedy call mostly needs none
            written[: len(words)] = words
            self._device.write(self._orders, self._written_array[:end], stream)
        if notes:
            self._tables.apply(self._orders, self.max_rows, len(notes) // WORD_BYTES, stream)

    def _run(self, logits: View) -> None:
        self._in_use = logits  # the caller may drop its reference before the kernels run
        for launch in self._launches.get(_place(logits)) or self._new_launches(logits):
            launch(self.stream)

    def _new_launches(self, logits: View) -> list[Launch]:
        if not logits.shape[0]:
            return []
        place: object = _place(logits)
        if (buffer := self._borrow(logits)) is None:
            buffer, logits = self._copied(logits)
            place = buffer.address, _place(logits)
        if not self._is_flat:
            return list(self._plan(buffer, logits))
        if place not in self._launches:  # no argument changes until the logits move
            if len(self._launches) >= _KEPT_LAUNCHES:
                self._launches.clear()
            self._launches[place] = list(self._plan(buffer, logits))
        return self._launches[place]

    def _plan(self, buffer: Buffer, logits: View) -> Iterator[Launch]:
        shape, rows, device = self._shape, logits.shape[0], self._device
        scan, pick = _compiled(device, logits.dtype, self.guard, shape, shape.is_dense(logits))
        buffers = buffer, self._orders, self._attachments.memory.base, self._tables.memory.base
        sizes = *logits.strides, self.vocab, self.max_rows
        inputs: tuple[Buffer | int, ...] = (*buffers, self._summaries, *sizes)
        outputs = self._scratch, self._counters, self._results, self._host_results
        (blocks, steps), crew = shape.scan_split(rows, self._chunks), shape.crew(rows)
        for first in range(0, rows, _MAX_GRID_ROWS):
            height = min(rows - first, _MAX_GRID_ROWS)
            to_scan: tuple[Buffer | int, ...] = (*inputs, first, steps)
            to_pick: tuple[Buffer | int, ...] = (*inputs, first, crew, *outputs)
            yield prepare(device, scan, (blocks, height), shape.scan_threads, to_scan)
            yield prepare(device, pick, (crew, height), shape.threads, to_pick, overlap=True)

    def _wait(self) -> Results:
        read, self._marked = self._marked, None
        self._scores = read() if read else self._device.read(self._host_results, self.stream)
        if self.batch.exports:
            self._attachments.return_exports(self.stream)
        self._in_use = None
        return np.ndarray((_LINES, self.max_rows), _INT, self._scores, self.max_rows * SCORES.size)

    def _borrow(self, logits: View) -> Buffer | None:
        """An array that runs backwards lies before its first element, outside the argument."""
        return self._device.borrow(logits) if self._is_flat or min(logits.strides) >= 0 else None

    def _copied(self, logits: View) -> tuple[Buffer, View]:
        """The logits where the kernels can read them, and how they lie there."""
        self.capturable = False  # a captured graph would not repeat the copy
        bits = self._copied_to_host(logits, self._device.location)
        self._copy.write(np.ascontiguousarray(bits).reshape(-1).view(np.uint8), self.stream)
        return self._copy.buffer, replace(logits, address=0, strides=(self.vocab, 1))

    def _zeroed(self, nbytes: int) -> Buffer:
        buffer = self._device.allocate(nbytes)
        self._device.write(buffer, np.zeros(nbytes, np.uint8), None)
        return buffer


_place = attrgetter("address", "shape", "strides", "dtype", "device")


@cache
def _compiled(device: Any, dtype: str, guard: bool, shape: Shape, dense: bool) -> Sequence[Any]:
    source = program.source(device.prelude, dtype, guard, shape, dense)
    return list(device.compile(source, program.KERNELS))
