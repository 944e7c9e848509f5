"""Runs the kernel source on any device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from strata.kernels import program, recipe
from strata.kernels.arrays import View
from strata.kernels.attachments import Attachments
from strata.kernels.batch import RECORD, Batch
from strata.kernels.device import Buffer, Device
from strata.kernels.picker import Picker, Result, Results
from strata.kernels.program import Shape
from strata.kernels.window import Array

_MAX_GRID_ROWS = 65535
_SUMMARY_BYTES = _MASS_BYTES = 8
_WORD_BYTES = 4

_Arguments = tuple[Buffer | int, ...]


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
        self._device = device
        self._shape = shape or Shape.fitting(device.max_threads)
        self._chunks = chunks = -(-vocab // recipe.CHUNK)

        self._records = self._zeroed(max_rows * RECORD.itemsize)
        self._ballots = self._zeroed(max_rows * _WORD_BYTES)
        self._summaries = device.allocate(max_rows * chunks * _SUMMARY_BYTES)
        self._masses = device.allocate(max_rows * chunks * _MASS_BYTES)
        self._results = self._zeroed(len(Result) * max_rows * _WORD_BYTES)
        self._host_results = device.allocate(len(Result) * max_rows * _WORD_BYTES, mapped=True)
        self._attachments = Attachments(device, self._ballots, vocab)
        device.read(self._host_results, None)  # the zeroes are there before any other stream runs

        self._kernels: dict[tuple[str, bool], Sequence[Any]] = {}
        self._copy: tuple[int, Buffer] | None = None
        self._in_use: View | None = None

    @cached_property
    def device_results(self) -> Array:
        return self._device.as_array(self._results, (len(Result), self.max_rows), "int32")

    def new_probabilities(self, rows: int) -> Array:
        if self._records.address is None:
            return super().new_probabilities(rows)
        buffer = self._device.allocate(rows * self.vocab * _WORD_BYTES)
        return self._device.as_array(buffer, (rows, self.vocab), "float32")

    def _upload(self, batch: Batch) -> None:
        self._attachments.place(batch, self.stream)
        data = batch.records.view(np.uint8)
        # Rows that the last batch used and this one does not become padding again.
        if (unused := self.batch.records.nbytes - len(data)) > 0:
            data = np.concatenate([data, np.zeros(unused, np.uint8)])
        if len(data):
            self._device.write(self._records, data, self.stream)

    def _run(self, logits: View) -> None:
        rows, launch = logits.shape[0], self._device.launch
        if not rows:
            return
        buffer, logits = self._reach(logits)
        scan, pick = self._kernels_for(logits)
        inputs: _Arguments = (
            buffer,
            *logits.strides,
            self.vocab,
            self._records,
            self._attachments.base,
        )
        outputs: _Arguments = (
            self._masses,
            self._ballots,
            self._results,
            self._host_results,
            self.max_rows,
        )
        blocks, steps = self._shape.scan_split(rows, self._chunks)
        for first in range(0, rows, _MAX_GRID_ROWS):
            height = min(rows - first, _MAX_GRID_ROWS)
            shared: _Arguments = (first, *inputs, self._summaries)
            launch(scan, (blocks, height), self._shape.scan_threads, (*shared, steps), self.stream)
            launch(pick, (1, height), self._shape.threads, (*shared, *outputs), self.stream)

    def _wait(self) -> Results:
        data = self._device.read(self._host_results, self.stream)
        self._attachments.return_exports(self.stream)
        self._in_use = None
        return data.view(np.int32).reshape(len(Result), self.max_rows)

    def _kernels_for(self, logits: View) -> Sequence[Any]:
        dtype, dense = build = logits.dtype, self._shape.is_dense(logits)
        if build not in self._kernels:
            self._kernels[build] = _compiled(self._device, dtype, self.guard, self._shape, dense)
        return self._kernels[build]

    def _reach(self, logits: View) -> tuple[Buffer, View]:
        """The logits where the kernels can read them, and how they lie there."""
        if (borrowed := self._device.borrow(logits)) is not None:
            self._in_use = logits  # the caller may drop its reference before the kernels run
            return borrowed, logits
        self.capturable = False  # a replay would not repeat the copy
        bits = self._copied_to_host(logits, self._device.location)
        data = np.ascontiguousarray(bits).reshape(-1).view(np.uint8)
        if self._copy is None or self._copy[0] < len(data):
            self._device.read(self._host_results, self.stream)  # the old copy may be in use
            self._copy = len(data), self._device.allocate(len(data))
        self._device.write(self._copy[1], data, self.stream)
        return self._copy[1], replace(logits, address=0, strides=(self.vocab, 1))

    def _zeroed(self, nbytes: int) -> Buffer:
        buffer = self._device.allocate(nbytes)
        self._device.write(buffer, np.zeros(nbytes, np.uint8), None)
        return buffer


@cache
def _compiled(device: Any, dtype: str, guard: bool, shape: Shape, dense: bool) -> Sequence[Any]:
    source = program.source(device.prelude, dtype, guard, shape, dense)
    return list(device.compile(source, program.KERNELS))
