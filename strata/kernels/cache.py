"""Compiled kernels on disk, for the compilers that keep none safely themselves.

An entry is a checksum and a binary. It appears whole or not at all, so processes need no lock: two
that start together both compile, and the later one replaces an entry with its equal.
"""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

log = logging.getLogger("strata")

_FORMAT = "kernels-1"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KEPT_ENTRIES = 256


def cached(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `key` holds all that it depends on: source, compiler and device."""
    path = _folder() / hashlib.sha256(repr(tuple(key)).encode()).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        binary = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(path, binary):
            return binary
    binary = build()
    try:
        _store(path, _checksum(path, binary) + binary)
    except OSError as error:
        _announce_failure(path.parent, error.strerror)
    return binary


def _folder() -> Path:
    if chosen := os.environ.get("STRATA_CACHE_DIR"):
        return Path(chosen).expanduser() / _FORMAT
    from platformdirs import user_cache_path

    return user_cache_path("strata") / _FORMAT


def _checksum(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(entry)
    Path(file.name).replace(path)
    with suppress(OSError):  # another process may be pruning too
        newest_first = sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime)
        for old in newest_first[_KEPT_ENTRIES:]:
            old.unlink()


@cache
def _announce_failure(folder: Path, why: str | None) -> None:
    log.warning("cannot keep compiled kernels in %s (%s): set STRATA_CACHE_DIR", folder, why)
