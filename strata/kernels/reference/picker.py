"""Takes a batch through check, adjustments, pick and verify, a block of rows at a time."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata.kernels import recipe
from strata.kernels.arrays import HOST, View, host_bits, widen
from strata.kernels.batch import NO_TOKEN, RECORD, RECORD_BYTES, Batch, Flag, Records
from strata.kernels.picker import BAD_PROBABILITIES, SCORES, Picker, Result, Results
from strata.kernels.reference import adjust, chunked, logprobs, probability, ranked
from strata.kernels.reference.rows import Rows, flagged
from strata.kernels.window import Status

_BLOCK_LOGITS = 1 << 20  # so many stay in the processor's cache
_PLAIN_GREEDY = Flag.ACTIVE | Flag.GREEDY
# NumPy takes microseconds to look into an enum's member.
_TOKEN, _STATUS, _ACCEPTED = map(int, (Result.TOKEN, Result.STATUS, Result.ACCEPTED))
_OK, _EMPTY, _NONFINITE = map(int, (Status.OK, Status.EMPTY, Status.NONFINITE))
_EDITED = Flag.BIASED | Flag.BANNED | Flag.PENALISED
_WHOLE_RECORD = np.dtype([*RECORD.descr, ("position", "<u8"), ("draft", "<i8")])

T = TypeVar("T")


class NumpyPicker(Picker):
    marks = True

    def __init__(self, vocab: int, max_rows: int, guard: bool) -> None:
        super().__init__("numpy", vocab, max_rows, guard)
        self._results = np.zeros((len(Result), max_rows), np.int32)
        self._scores = bytearray(max_rows * SCORES.size)
        self._upload(self.batch)

    @property
    def device_results(self) -> Results:
        return self._results

    def _upload(self, batch: Batch) -> None:
        # Like a device, keep a copy: the caller may refill its mask before the launch.
        self._masks = _by_row([(rows, host_bits(mask).copy()) for rows, mask in batch.masks])
        self._probabilities = _by_row([(rows, host_bits(q)) for rows, q in batch.probabilities])
        self._exports = _by_row([(rows, host_bits(out)) for rows, out in batch.exports])
        self._records = records = _whole_records(batch)
        histories = _for_rows(batch.histories + batch.counted_histories)
        biases, self._edits = _for_rows(batch.biases), {}
        for row in flagged(records, _EDITED).nonzero()[0].tolist():
            drafts = records["draft"][row - records["index"].item(row) : row].tolist()
            tables = histories.get(row), biases.get(row)
            self._edits[row] = adjust.edits_of(records[row], *tables, drafts, self.vocab)

    def _wait(self) -> Results:
        return self._results

    def _run(self, logits: View) -> None:
        bits, records = self._copied_to_host(logits, HOST), self._records
        count, step = len(records), max(_BLOCK_LOGITS // self.vocab, 1)
        for first in range(0, count, step):
            block = slice(first, min(first + step, count))
            raw = widen(bits[block])
            if (tokens := _plain_argmax(records[block], raw)) is None:
                self._pick_block(block, raw)
            else:
                self._results[_TOKEN, block] = tokens
                self._results[_STATUS, block] = _OK
        self._results[_ACCEPTED, :count] = _accepted(records, self._results[:, :count])

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def _pick_block(self, block: slice, raw: recipe.F32) -> None:
        records = self._records[block]
        self._results[_TOKEN, block] = NO_TOKEN
        values, nonfinite = adjust.checked(raw, records, self.guard)
        numbers = np.arange(block.start, block.stop)
        rows = Rows.of(self._adjusted(values, block), records, numbers)
        status = np.where(rows.best < recipe.LOWEST_RANK, _EMPTY, _OK)
        status[nonfinite] = _NONFINITE
        self._results[_STATUS, block] = status
        for alike in _groups(rows.only(status == _OK)):
            self._results[_TOKEN, alike.numbers] = self._pick(alike)
        for row in flagged(records, Flag.LOGPROBS).nonzero()[0]:
            if (token := self._results[_TOKEN, block.start + row]) != NO_TOKEN:
                scores = logprobs.scores(values[row], int(token))
                SCORES.pack_into(self._scores, (block.start + row) * SCORES.size, *scores)

    def _adjusted(self, values: recipe.F32, block: slice) -> recipe.F32:
        if not (self._masks or self._edits):
            return values
        values = values.copy()
        for number, row in zip(_numbers(block), values, strict=True):
            if number in self._masks:
                adjust.apply_mask(row, self._masks[number])
            if number in self._edits:
                adjust.apply_edits(row, self._records[number], self._edits[number])
        return values

    def _pick(self, rows: Rows) -> NDArray[np.int64]:
        flags = rows.records["flags"].item(0)
        if flags & Flag.GREEDY:
            return ranked.best_tokens(rows)
        if not flags & Flag.RANKED:
            return chunked.draw(rows)
        kept = ranked.kept_set(rows)
        tokens = ranked.draw(rows, kept)
        if flags & Flag.EXPORT:
            for number, weights in zip(rows.numbers, kept.by_id(self.vocab), strict=True):
                self._exports[number][:] = weights * 2.0**-recipe.WEIGHT_BITS
        if flags & Flag.JUDGE:
            q = np.stack([self._probabilities[number] for number in rows.numbers])
            tokens, valid = probability.judge(rows.records, kept.by_id(self.vocab), q, tokens)
            self._results[_STATUS, rows.numbers[~valid]] = BAD_PROBABILITIES
        return tokens


def _whole_records(batch: Batch) -> Records:
    """With the words spelt out: each row's position, and the draft that its pick is held to."""
    records = np.zeros(batch.rows, _WHOLE_RECORD)
    start = records.view(np.uint8).reshape(-1, _WHOLE_RECORD.itemsize)[:, :RECORD_BYTES]
    start[:] = np.frombuffer(batch.data, np.uint8).reshape(-1, RECORD_BYTES)
    if batch.words:
        words, index = np.frombuffer(batch.words, np.uint64), records["index"]
        records["position"] = words[np.arange(batch.rows) - index] + index
        records["draft"][:-1] = words[1:]
    return records


def _plain_argmax(records: Records, raw: recipe.F32) -> list[int] | None:
    """The commonest block, greedy with nothing to adjust or to flag, needs no copy and no ranks."""
    if set(records["flags"].tolist()) != {_PLAIN_GREEDY}:
        return None
    tokens: list[int] = raw.argmax(axis=1).tolist()  # a NaN counts as the largest
    tops = [abs(raw.item(row, token)) for row, token in enumerate(tokens)]
    is_plain = all(recipe.TINY < top <= recipe.HUGE for top in tops) and raw.min() >= -recipe.HUGE
    return tokens if is_plain else None


def _groups(rows: Rows) -> Iterator[Rows]:
    """Rows that take the same steps, and so can take them together."""
    steps = rows.records["flags"] & (Flag.GREEDY | Flag.RANKED | Flag.JUDGE | Flag.EXPORT)
    kinds = steps.astype(np.int64) << 32 | rows.records["top_k"]
    for kind in set(kinds.tolist()):
        yield rows.only(kinds == kind)


def _accepted(records: Records, results: Results) -> list[int]:
    """For each row, the count of its window."""
    tokens, statuses, _ = results.tolist()
    sizes, drafts = records["window_rows"].tolist(), records["draft"].tolist()
    counts: list[int] = []
    while (first := len(counts)) < len(sizes):
        size, count = sizes[first], 0
        while count + 1 < size and tokens[first + count] == drafts[first + count]:
            count += 1
        counts += [-1 if _NONFINITE in statuses[first : first + size] else count] * size
    return counts


def _by_row(arrays: list[tuple[slice, NDArray[Any]]]) -> dict[int, NDArray[Any]]:
    return {row: array[row - rows.start] for rows, array in arrays for row in _numbers(rows)}


def _for_rows(items: list[tuple[slice, T]]) -> dict[int, T]:
    return {row: item for rows, item in items for row in _numbers(rows)}


def _numbers(rows: slice) -> range:
    return range(rows.start, rows.stop)
