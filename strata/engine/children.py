"""The server's processes: children that Ctrl-C does not reach and that end with their parent."""

import ctypes
import gc
import os
import platform
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

# -P: a `strata.py` or `torch.py` in the working directory is not to be imported.
PYTHON = (sys.executable, "-P")
PARENT_VARIABLE = "_STRATA_PARENT"
"""Tells an engine its server's process id. Under Windows its own parent may be a launcher."""

# Keywords for starting a child. uvloop, which Ray's actors run, refuses `process_group`.
if sys.platform == "win32":
    DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    DETACHED: dict[str, Any] = {"start_new_session": True}

_TRIM_SECONDS = 5.0
_M_ARENA_MAX = -8  # from malloc.h


def use_one_heap() -> None:
    """Call it before any thread starts. glibc would give each thread an arena of its own, and
    trimming passes over the free end of those, which is up to 64 MiB apiece.
    """
    if _has_glibc() and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def tune_for_serving() -> None:
    """For a process that has loaded, and streams in one thread while another reads requests."""
    # The streaming thread gives the interpreter up at each system call, so 5 ms would add up.
    sys.setswitchinterval(0.0005)
    # A large request brings on a full collection, which need not visit PyTorch's objects.
    gc.collect()
    gc.freeze()
    if _has_glibc():
        threading.Thread(target=_trim_heap, daemon=True).start()


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _trim_heap() -> None:
    """glibc keeps what a large request has freed until it is asked."""
    trim = ctypes.CDLL(None).malloc_trim
    while True:
        time.sleep(_TRIM_SECONDS)
        trim(0)


def exit_with(parent: int) -> None:
    """End this process when `parent` ends, whatever its main thread is doing by then."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
