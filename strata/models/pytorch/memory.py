"""How much room a device has, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from strata.errors import OutOfMemoryError

ADVICE = (
    "lower --context or --slots, use a smaller or quantised model, or add a --layer-split device"
)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    vendor = torch.get_device_module(device)
    cached = vendor.memory_reserved(device) - vendor.memory_allocated(device)
    return int(vendor.mem_get_info(device)[0] + cached)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


@contextmanager
def room_for(work: str) -> Iterator[None]:
    """Turns an allocator's failure into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator has no error class of its own.
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not exhausted and "DefaultCPUAllocator" not in str(error):
            raise
        raise OutOfMemoryError(f"out of memory for {work}: {ADVICE}") from None
