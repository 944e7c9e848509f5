"""The prefix cache's folder: a file for each page or snapshot, which replicas may share.

A file's name is a hash of the model and the tokens, so processes need no lock: an entry appears
whole or not at all, and two that write it write the same. Its time of modification is its last
use, a little earlier for each page before it, so that a prefix outlives what follows it.

Format 1: the letters `STRATAKV`, the version (uint32), the CRC-32 of the file's name and then the
data (uint32), and the data's length (uint64), all little-endian; zeros up to byte 64; the data.
"""

import hashlib
import logging
import os
import re
import secrets
import struct
import threading
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata.core.cache.orders import Entry
from strata.errors import InputError
from strata.models.protocol import Blob

log = logging.getLogger("strata")

VERSION = 1
_MAGIC = b"STRATAKV"
_HEADER = struct.Struct("<8sIIQ40x")
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(page|state)(?P<unfinished>\.[0-9a-f]{16}\.tmp)?")
_ABANDONED_NS = 600 * 10**9  # after this long, an unfinished file's writer was killed
_STEP_NS = 1000
# 1 in this of the limit is freed at once, and written between two counts. So each further writer
# may take the folder past its limit by that much.
_SWEEP_SHARE = 16


class Disk:
    """Safe to share between threads. Nothing raises after the start: a fault is a miss."""

    def __init__(self, folder: Path, limit: int, identity: str) -> None:
        self.folder = folder
        self.generation = 0
        """Counts the calls of `cancel_writes`."""
        self.limit = limit
        self._identity = hashlib.sha256(identity.encode(errors="surrogateescape")).digest()
        self._room = 0
        """What may be written before the folder is counted again."""
        self._publishing = threading.Lock()
        self._has_warned = False
        self.nbytes = 0
        """In the folder at its last count, and written by this process since."""
        with suppress(OSError):
            self.nbytes = sum(size for _, size, _ in self._own_files())

    def find(self, keys: Sequence[bytes]) -> set[Entry]:
        """The entries along one prompt. They count as used."""
        found, now = set(), time.time_ns()
        for number, entry in enumerate(_entries(keys)):
            with suppress(OSError):
                os.utime(self._path(entry), ns=(now, now - number * _STEP_NS))
                found.add(entry)
        return found

    def has(self, entry: Entry) -> bool:
        return os.path.exists(self._path(entry))  # noqa: PTH110 (pathlib's can raise)

    def read(self, entry: Entry) -> Blob | None:
        """A file that is not what its name says is deleted."""
        path = self._path(entry)
        try:
            content = np.fromfile(path, np.uint8)
        except (OSError, MemoryError):
            return None
        header, data = content[: _HEADER.size], content[_HEADER.size :]
        if header.tobytes() == _header(path, data):
            return data
        _delete(path)
        return None

    def write(self, entry: Entry, data: Blob, *, after: Entry | None, generation: int) -> None:
        """`after` is the page before. An entry of an earlier generation is not kept."""
        path = self._path(entry)
        unfinished = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
        used = time.time_ns()
        with suppress(OSError):
            used = self._path(after).stat().st_mtime_ns - _STEP_NS if after else used
        try:
            if not self._make_room(_HEADER.size + data.nbytes, used):
                return
            with open(unfinished, "xb", opener=_open_privately) as file:
                file.write(_header(path, data))
                file.write(data.data)
            with self._publishing:
                if generation == self.generation:
                    unfinished.replace(path)
                    os.utime(path, ns=(used, used))
        except OSError as error:
            self._warn(error)
        finally:
            _delete(unfinished)

    def cancel_writes(self) -> None:
        with self._publishing:
            self.generation += 1

    def forget(self, keys: Sequence[bytes]) -> None:
        for entry in _entries(keys):
            _delete(self._path(entry))
        self._room = 0  # so the next write counts the folder

    def _path(self, entry: Entry) -> Path:
        return (
            self.folder / f"{hashlib.sha256(self._identity + entry.key).hexdigest()}.{entry.kind}"
        )

    def _make_room(self, nbytes: int, used: int) -> bool:
        """Delete the files that were used longest ago, but none that was used after `used`."""
        if nbytes > self._room:
            spare = max(self.limit // _SWEEP_SHARE, nbytes)
            files = sorted(self._own_files(), reverse=True)
            free = self.limit - sum(size for _, size, _ in files)
            while files and free < spare <= self.limit and (files[-1][0] < used or free < 0):
                _, size, path = files.pop()
                _delete(path)
                free += size
            self._room, self.nbytes = min(free, spare), self.limit - free
        if nbytes > self._room:
            return False
        self._room -= nbytes
        self.nbytes += nbytes
        return True

    def _own_files(self) -> Iterable[tuple[int, int, Path]]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been cleared away
        for file in list(os.scandir(self.folder)):
            with suppress(FileNotFoundError):  # another replica has deleted it
                if (name := _OWN_NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                    facts = file.stat()
                    if not name["unfinished"]:
                        yield facts.st_mtime_ns, facts.st_size, Path(file)
                    elif time.time_ns() - facts.st_mtime_ns > _ABANDONED_NS:
                        _delete(Path(file))

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "cannot write to the cache in %s (%s): prompts that it lacks will be prefilled "
                "again after a restart",
                *(self.folder, error.strerror),
            )


def private_folder(name: str) -> Path:
    """Entries tell what a conversation said, and whoever can write them can steer a reply."""
    folder = Path(os.path.expanduser(name), f"strata-kv-{VERSION}")  # noqa: PTH111
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_own = not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid()
        if is_own:
            folder.chmod(0o700)
    except (OSError, ValueError) as error:
        raise InputError(f"--cache-dir: cannot use {folder}: {error}") from None
    if not is_own:
        raise InputError(f"--cache-dir: {folder} belongs to another user; choose another")
    return folder.absolute()


def _entries(keys: Iterable[bytes]) -> Iterable[Entry]:
    return (entry for key in keys for entry in (Entry(key, "page"), Entry(key, "state")))


def _header(path: Path, data: Blob) -> bytes:
    checksum = zlib.crc32(data.data, zlib.crc32(path.name.encode()))
    return _HEADER.pack(_MAGIC, VERSION, checksum, data.nbytes)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
