"""Keeps work in order behind PyTorch's, and its memory alive until it is done."""

import atexit
import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import dpctl

_CAPSULE_NAME = b"SyclQueueRef"
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Queues:
    """One line of work, on whichever in-order queue is current."""

    def __init__(self, current: Callable[[], Any]) -> None:
        self._current = current
        self.latest = current()
        self._pending: deque[tuple[Any, object]] = deque()
        self._lock = threading.Lock()
        atexit.register(self.wait)

    def submit(self, work: Callable[[Any], Any], memory: object) -> None:
        """`work` takes the queue and gives an event. Freeing USM does not wait for its users."""
        with self._lock:
            if (queue := self._current()) != self.latest:
                queue.submit_barrier([self.latest.submit_barrier()])
                self.latest = queue
            self._pending.append((work(queue), memory))
            self._release_finished()

    def wait(self) -> None:
        with self._lock:
            self.latest.wait()
            self._pending.clear()

    def _release_finished(self) -> None:
        complete = dpctl.event_status_type.complete
        while self._pending and self._pending[0][0].execution_status == complete:
            self._pending.popleft()


def queues_for(device: Any, index: int) -> Queues:
    """PyTorch's current stream where it has this GPU; otherwise a queue of our own."""
    torch = sys.modules.get("torch")
    if torch and index < torch.xpu.device_count():
        return Queues(lambda: _queue_at(torch.xpu.current_stream(index).sycl_queue))
    # Other libraries allocate in the default context, and a pointer means nothing in another.
    queue = dpctl.SyclQueue(device.sycl_platform.default_context, device, property="in_order")
    return Queues(lambda: queue)


def _queue_at(address: int) -> Any:
    """dpctl copies the `sycl::queue` that a capsule points to."""
    return dpctl.SyclQueue(_new_capsule(address, _CAPSULE_NAME, None))
