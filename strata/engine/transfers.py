"""Carries out the prefix cache's orders on a model: moves at once, transfers in the background.

One thread takes snapshots and loads prefixes, in order. A second offloads pages, which a growing
reply may need in the middle of a long load. A third looks prompts up on disk, and a fourth writes
there, so that nothing waits for that.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar, cast

from strata.core.cache.orders import (
    CopyPage,
    Entry,
    Forget,
    Load,
    Move,
    Offload,
    Probe,
    Save,
    Seek,
    Source,
    Store,
    Transfer,
    Wipe,
)
from strata.core.cache.tree import HostCopy, Node, Snapshot, page_keys
from strata.core.scheduler import Scheduler
from strata.engine.disk import Disk
from strata.errors import ModelError
from strata.models.protocol import Blob, Model

_BATCH_BYTES = 64 * 2**20
_READERS = 4  # of files: a checksum is slower than a good disk
_FAULTS = (ModelError, MemoryError)  # no memory, or state that the runner cannot read

_T = TypeVar("_T")


class Transfers:
    def __init__(self, model: Model, scheduler: Scheduler, disk: Disk | None = None) -> None:
        self.copier: Executor = ThreadPoolExecutor(1, "strata-copy")
        self.offloader: Executor = ThreadPoolExecutor(1, "strata-offload")
        self.finder: Executor = ThreadPoolExecutor(1, "strata-find")
        self.writer: Executor = ThreadPoolExecutor(1, "strata-write")
        self._readers = ThreadPoolExecutor(_READERS, "strata-read")
        self._model = model
        self._scheduler = scheduler
        self.disk = disk
        self._under_way: dict[Future[Any], Transfer | None] = {}

    @property
    def has_news(self) -> bool:
        return any(future.done() for future in self._under_way)

    @property
    def is_saving(self) -> bool:
        """Whether a snapshot still takes memory on the device."""
        return any(not (each or future.done()) for future, each in self._under_way.items())

    def start(self) -> None:
        """All that has been ordered. If there are moves, no pass may be open."""
        cache = self._scheduler.cache
        while cache.moves:
            self._move(cache.moves.pop(0))
        if cache.transfers:
            self._model.fence()
            for transfer in cache.transfers:
                self._under_way[self._submit(transfer)] = transfer
            cache.transfers.clear()

    def collect(self) -> None:
        """Hand the scheduler the transfers that have ended. No pass may be open."""
        for future in [future for future in self._under_way if future.done()]:
            transfer, result = self._under_way.pop(future), future.result()
            if isinstance(transfer, Load) and result and not transfer.abandoned:
                try:
                    result(transfer.slot, transfer.length)
                except _FAULTS:
                    transfer.failed = transfer.snapshot
            if transfer:
                self._scheduler.transferred(transfer)

    def wait(self, seconds: float) -> None:
        """For the next transfer to end, if one is under way."""
        if self._under_way:
            wait(self._under_way, seconds, FIRST_COMPLETED)

    def close(self) -> None:
        """What is on its way to disk gets there."""
        self.start()
        for executor in self.copier, self.offloader, self.finder, self.writer, self._readers:
            executor.shutdown()

    def _move(self, move: Move) -> None:
        match move:
            case Seek(slot, length):
                self._model.seek(slot, length)
            case Wipe(slot):
                self._model.wipe(slot)
            case CopyPage(source, target):
                self._model.copy_page(source, target)
            case Save(slot, copy) if copy.is_wanted:
                try:
                    fetch = self._model.snapshot(slot)
                except _FAULTS:
                    self._scheduler.cache.tiers.drop_copy(copy)
                else:
                    self._model.fence()
                    self._under_way[self.copier.submit(_fill, copy, fetch)] = None

    def _submit(self, transfer: Transfer) -> Future[Any]:
        if isinstance(transfer, Offload):
            return self.offloader.submit(self._offload, transfer)
        if isinstance(transfer, Load):
            return self.copier.submit(self._load, transfer)
        disk = self.disk
        assert disk
        if isinstance(transfer, Probe):
            return self.finder.submit(self._probe, transfer, disk)
        if isinstance(transfer, Forget):
            disk.cancel_writes()
            return self.finder.submit(lambda: disk.forget(self._keys(transfer.tokens)))
        # By way of the thread that may still be fetching its snapshot.
        return self.copier.submit(self._queue_store, transfer, disk, disk.generation)

    def _probe(self, probe: Probe, disk: Disk) -> None:
        probe.found.keys = self._keys(probe.tokens)
        probe.found.entries = disk.find(probe.found.keys)

    def _queue_store(self, store: Store, disk: Disk, generation: int) -> None:
        stored = self.writer.submit(self._store, store.items, disk, generation)
        stored.add_done_callback(Future.result)  # which logs what nobody foresaw

    def _offload(self, offload: Offload) -> None:
        with suppress(*_FAULTS):
            for batch in self._batches([each for each in offload.pages if each[1].is_wanted]):
                blobs = self._model.read_pages([page for page, _ in batch])
                for (_, copy), blob in zip(batch, blobs, strict=True):
                    copy.data = blob

    def _load(self, load: Load) -> Callable[[int, int], None] | None:
        """Returns what puts the snapshot in its slot, if there is one."""
        for batch in self._batches(load.pages):
            if load.abandoned:
                return None
            blobs = list(self._readers.map(self._read, [source for _, source in batch]))
            for (_, source), blob in zip(batch, blobs, strict=True):
                if blob is None or blob.nbytes != self._model.page_bytes:
                    load.failed = source
                    return None
            try:
                self._model.write_pages([page for page, _ in batch], cast(list[Blob], blobs))
            except _FAULTS:
                load.failed = batch[0][1]
                return None
        if load.snapshot and not load.abandoned:
            with suppress(*_FAULTS):
                if (snapshot := self._read(load.snapshot)) is not None:
                    return self._model.restorer(snapshot)
            load.failed = load.snapshot
        return None

    def _read(self, source: Source) -> Blob | None:
        if isinstance(source, HostCopy):
            blob: Blob | None = source.data
            return blob
        assert self.disk
        return self.disk.read(source)

    def _store(self, items: Sequence[Node | Snapshot], disk: Disk, generation: int) -> None:
        for item in items:
            node = item.node if isinstance(item, Snapshot) else item
            entry = Entry(node.key, "page" if item is node else "state")
            before = node.parent if item is node else node if self._model.page_bytes else None
            after = Entry(before.key, "page") if before and before.end else None
            if after and not disk.has(after):
                return  # without the page before it, it is of no use
            with suppress(*_FAULTS):
                blob = None if disk.has(entry) else self._current(item)
                if blob is not None and self._model.is_finite(blob, page=item is node):
                    disk.write(entry, blob, after=after, generation=generation)

    def _current(self, item: Node | Snapshot) -> Blob | None:
        """Its data, from wherever that lies by now. The scheduler goes on meanwhile."""
        if isinstance(item, Node):
            evictions, page = item.evictions, item.page
            if page is not None:
                [blob] = self._model.read_pages([page])
                if (evictions, page) == (item.evictions, item.page):
                    return blob
        copy = item.host
        return self._read(copy) if copy else None

    def _keys(self, tokens: Sequence[int]) -> list[bytes]:
        return page_keys(tokens, self._model.page_tokens)

    def _batches(self, pages: Sequence[_T]) -> Iterator[Sequence[_T]]:
        size = max(_BATCH_BYTES // max(self._model.page_bytes, 1), _READERS)
        return (pages[start : start + size] for start in range(0, len(pages), size))


def _fill(copy: HostCopy, fetch: Callable[[], Blob]) -> None:
    with suppress(*_FAULTS):
        copy.data = fetch() if copy.is_wanted else None
