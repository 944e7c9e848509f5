"""All that differs between CUDA, ROCm, XPU and the CPU: limits, memory, streams and graphs.

PyTorch's ROCm build calls its devices `cuda`, and `torch.xpu` has nearly the same functions.
"""

import gc
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import version
from platform import machine
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from strata.kernels.hardware import gist

_log = logging.getLogger(__name__)

_DRIVER_BYTES = 600 * 2**20  # about what a process costs a card beside its tensors
_COPY_BYTES = 16 * 2**20
_AMD_WITHOUT_BFLOAT16 = ("gfx8", "gfx900", "gfx902", "gfx906", "gfx90c", "gfx10")

Step = Callable[..., Tensor]
Amend = Callable[[list[Tensor]], None]


def _as_is(inputs: list[Tensor]) -> None:
    pass


class Target(NamedTuple):
    """What Triton builds for. Tiles are chosen from this alone, so a test can name another card."""

    backend: str  # cuda, hip or xpu
    arch: int | str  # such as 86 or "gfx1100"
    shared_bytes: int  # for one program: shared memory, LDS or SLM
    processors: int = 128  # multiprocessors, compute units or Xe cores


@cache
def target(device: torch.device) -> Target:
    """Asks Triton, since it is Triton that refuses a kernel over the limit."""
    from triton.runtime import driver

    with torch.get_device_module(device).device(device):
        found = driver.active.get_current_target()
        limits = driver.active.utils.get_device_properties(driver.active.get_current_device())
    arch = "xe" if found.backend == "xpu" else found.arch  # Intel's is a table of features
    return Target(found.backend, arch, limits["max_shared_mem"], limits["multiprocessor_count"])


def describe(device: torch.device) -> str:
    """The hardware and the libraries, which decide how sums round."""
    name = f"{machine()} {torch.backends.cpu.get_cpu_capability()}"
    if device.type != "cpu":
        name = torch.get_device_module(device).get_device_name(device)
    triton = (
        getattr(sys.modules.get("triton"), "__version__", None) if device.type != "cpu" else None
    )
    return f"{name} {torch.__version__} {version('transformers')} {triton}"


def hardware(devices: Iterable[torch.device]) -> str:
    """As a person would name it."""
    return " + ".join(
        "CPU" if each.type == "cpu" else torch.get_device_module(each).get_device_name(each)
        for each in dict.fromkeys(devices)
    )


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. PyTorch's own `is_bf16_supported` says yes to every AMD card."""
    if device.type == "cpu":
        return True
    card = torch.get_device_module(device).get_device_properties(device)
    if device.type == "xpu":
        return bool(card.has_bfloat16_conversions or card.has_subgroup_matrix_multiply_accumulate)
    if torch.version.hip:
        return not card.gcnArchName.startswith(_AMD_WITHOUT_BFLOAT16)
    return bool(card.major >= 8)


def free_bytes(device: torch.device) -> int:
    on_host = int(psutil.virtual_memory().available)
    if device.type == "cpu":
        return on_host
    vendor = torch.get_device_module(device)
    reserved = vendor.memory_reserved(device)
    try:
        free = vendor.mem_get_info(device)[0]
    except RuntimeError:
        if device.type != "xpu":
            raise
        # Integrated Arc, WSL2 and some drivers cannot tell, so other programs' share is unknown.
        card = vendor.get_device_properties(device)
        free = card.total_memory - reserved
        if getattr(card, "is_integrated_gpu", True):
            free = min(free, on_host)
    return int(free + reserved - vendor.memory_allocated(device))


def free_share(device: torch.device, share: float) -> int:
    """What this process may still take, if it is to have at most that share of the card.

    It goes by the card's size, so replicas that load at the same time do not count each other.
    """
    vendor = torch.get_device_module(device)
    reserved = vendor.memory_reserved(device)
    holes = reserved - vendor.memory_allocated(device)  # between weights, and of no use to a pool
    allowed = int(share * vendor.get_device_properties(device).total_memory) - _DRIVER_BYTES
    return int(min(free_bytes(device) - holes, allowed - reserved))


@contextmanager
def peak_growth(devices: Iterable[torch.device]) -> Iterator[dict[torch.device, int]]:
    """Gives, once it has ended, how much more memory each GPU needed meanwhile."""
    grown: dict[torch.device, int] = {}
    for device in devices:
        release_cached(device)
        torch.get_device_module(device).reset_peak_memory_stats(device)
        grown[device] = -torch.get_device_module(device).memory_reserved(device)
    yield grown
    for device in grown:
        grown[device] += torch.get_device_module(device).max_memory_reserved(device)


def any_length_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Keeps PyTorch from cuDNN's attention, which makes a new plan for each length of keys."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def release_cached(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """For work on a GPU whose temporaries no lasting tensor is to share a block with.

    The allocator could else never give the rest of that block back. It keeps streams' blocks apart.
    """
    vendor, stream = torch.get_device_module(device), _side_stream(device)
    stream.wait_stream(vendor.current_stream(device))
    with vendor.stream(stream):
        yield
    vendor.current_stream(device).wait_stream(stream)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class Handoff(NamedTuple):
    """Hidden rows on the next stage's device, and the event after which they may be read."""

    rows: Tensor
    ready: Any


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    output: Tensor


class Stream:
    """A stage's queue of work. On the CPU, work is done at once."""

    handle: int | None = None
    has_graphs = False
    insists = False
    """Whether a capture that fails is an error, and not the end of graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def entered(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(
        self, step: Step, inputs: list[Tensor], shape: Hashable | None = None, amend: Amend = _as_is
    ) -> Tensor:
        """`step(*inputs)` on this device. Steps of one `shape` must queue the same work.

        `amend` may change the inputs once they are there. It is part of no graph.
        """
        arrived = [tensor.to(self.device) for tensor in inputs]
        amend(arrived)
        return step(*arrived)

    def send(self, rows: Tensor, device: torch.device) -> Handoff:
        return Handoff(rows.to(device), None)

    def receive(self, handoff: Handoff) -> Tensor:
        if handoff.ready is not None:
            handoff.ready.synchronize()
        return handoff.rows

    def wait(self) -> None:
        """For all that is queued."""

    def fence(self) -> None:
        """Make the copies that start from now on follow all that is queued."""

    def download(self, parts: Sequence[Tensor], target: Tensor) -> None:
        """Into bytes on the host, one after another. Any thread may copy, beside the queue."""
        for part, place in zip(parts, laid_out(target, parts), strict=True):
            place.copy_(part)

    def upload(self, source: Tensor, parts: Sequence[Tensor]) -> None:
        for part, place in zip(parts, laid_out(source, parts), strict=True):
            part.copy_(place)

    def arrival(self, source: Tensor) -> Tensor:
        """Bytes of the host, on the device and ready for the queue."""
        return source

    def close(self) -> None:
        """Wait for what is queued and drop the graphs, since their memory is about to be freed."""


class _Channel:
    """One direction of copies between a GPU and the host, on a stream of its own.

    They go in pieces through pinned memory: an unpinned copy would hold up the driver, and a long
    one the small copies of a pass.
    """

    def __init__(self, device: torch.device) -> None:
        self._vendor = torch.get_device_module(device)
        self.stream = self._vendor.Stream(device)
        self._pinned = torch.empty(_COPY_BYTES, dtype=torch.uint8, pin_memory=True)
        self._lock = threading.Lock()

    @contextmanager
    def taken(self, like: Tensor) -> Iterator[Tensor]:
        with self._lock, self._vendor.stream(self.stream):
            yield laid_out(self._pinned, [like])[0]


class GpuStream(Stream):
    """A stream of its own lets a stage overlap the others, on one card as well."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._vendor = vendor = torch.get_device_module(device)
        self._stream = vendor.Stream(device)
        self._default = getattr(vendor, "default_stream", vendor.current_stream)(device)
        # The SYCL sampler takes no handle: it follows PyTorch's current stream.
        self.handle = getattr(self._stream, "cuda_stream", None)
        self._new_graph: Any = getattr(vendor, f"{device.type.upper()}Graph", None)
        self.has_graphs = self._new_graph is not None
        self._pool: Any = None
        self._seen: set[Hashable] = set()
        self.graphs: dict[Hashable, _Graph] = {}
        self._down, self._up = _Channel(device), _Channel(device)

    def entered(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._vendor.stream(self._stream)
        return context

    def run(
        self, step: Step, inputs: list[Tensor], shape: Hashable | None = None, amend: Amend = _as_is
    ) -> Tensor:
        # A copy from pinned memory never makes the host wait.
        inputs = [tensor.pin_memory() if tensor.is_cpu else tensor for tensor in inputs]
        if self.has_graphs and shape in self._seen and shape not in self.graphs:
            self._try_capture(step, inputs, shape)
        if shape in self.graphs:
            graph, buffers, output = self.graphs[shape]
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            amend(buffers)
            graph.replay()
            return output
        # The weights, and the settings of the kernels' first launch, came by the default stream.
        self._stream.wait_stream(self._default)
        arrived = [tensor.to(self.device, non_blocking=True) for tensor in inputs]
        amend(arrived)
        output = step(*arrived)
        if shape is not None:
            self._seen.add(shape)  # all is compiled now, so the next one can be captured
        return output

    def _try_capture(self, step: Step, inputs: list[Tensor], shape: Hashable) -> None:
        try:
            self.graphs[shape] = self._capture(step, inputs)
        except torch.OutOfMemoryError:
            if not self.graphs:
                self._pool = None  # a pool dies with its last graph
            raise
        except Exception as error:  # a fault of the step itself shows again when it is run
            if self.insists:
                raise
            self.has_graphs = False
            _log.warning(
                f"{self.device} runs uncaptured, which slows decoding, because a graph capture "
                f"failed ({gist(error)}): update the driver and PyTorch, or pass --no-capture"
            )

    def _capture(self, step: Step, inputs: list[Tensor]) -> _Graph:
        # Not `torch.cuda.graph`: it waits for the device and empties the allocator's cache.
        buffers = [torch.empty_like(tensor, device=self.device) for tensor in inputs]
        graph = self._new_graph()
        self._pool = self._pool or self._vendor.graph_pool_handle()
        mode = {"capture_error_mode": "thread_local"} if self.device.type == "cuda" else {}
        with torch.inference_mode(False):  # this makes tensors that the caller's own graphs share
            graph.capture_begin(self._pool, **mode)
        collecting = gc.isenabled()
        gc.disable()  # a finaliser that frees device memory would spoil the capture
        try:
            output = step(*buffers)
        except BaseException:
            with suppress(RuntimeError):  # the first error is the one that says why
                self._end_capture(graph)
            raise
        else:
            self._end_capture(graph)
        finally:
            if collecting:
                gc.enable()
        return _Graph(graph, buffers, output)

    def _end_capture(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Else the allocator takes the capture to be going on, and never gives memory back.
            with suppress(RuntimeError, AttributeError):
                end = getattr(torch._C, f"_{self.device.type}_endAllocateToPool")
                end(self._stream.device_index, self._pool)
            raise

    def send(self, rows: Tensor, device: torch.device) -> Handoff:
        # Always a copy: the next run of the graph overwrites `rows`, perhaps before they were read.
        sent = rows.to(device, non_blocking=device.type in ("cpu", self.device.type), copy=True)
        return Handoff(sent, self._stream.record_event())

    def receive(self, handoff: Handoff) -> Tensor:
        if handoff.ready is not None:
            self._stream.wait_event(handoff.ready)
        handoff.rows.record_stream(self._stream)
        return handoff.rows

    def wait(self) -> None:
        self._stream.synchronize()

    def fence(self) -> None:
        for channel in self._down, self._up:
            channel.stream.wait_stream(self._stream)

    def download(self, parts: Sequence[Tensor], target: Tensor) -> None:
        for part, place in _pieces(parts, target):
            with self._down.taken(part) as pinned:
                pinned.copy_(part, non_blocking=True)
                self._down.stream.synchronize()
                _copy_bytes(pinned, place)

    def upload(self, source: Tensor, parts: Sequence[Tensor]) -> None:
        for part, place in _pieces(parts, source):
            with self._up.taken(part) as pinned:
                _copy_bytes(place, pinned)
                part.copy_(pinned, non_blocking=True)
                self._up.stream.synchronize()

    def arrival(self, source: Tensor) -> Tensor:
        with self._vendor.stream(self._up.stream):
            arrived = torch.empty_like(source, device=self.device)
        self.upload(source, [arrived])
        arrived.record_stream(self._stream)
        return arrived

    def close(self) -> None:
        self._stream.synchronize()
        self.graphs.clear()
        self._seen.clear()
        self._pool = None


def laid_out(memory: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """The start of some bytes, seen as tensors like `parts`."""
    sizes = [part.nbytes for part in parts]
    places = zip(memory[: sum(sizes)].split(sizes), parts, strict=True) if parts else []
    return [place.view(part.dtype).view(part.shape) for place, part in places]


def _pieces(parts: Sequence[Tensor], memory: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part beside its place in `memory`, cut to fit the pinned buffer."""
    for part, place in zip(parts, laid_out(memory, parts), strict=True):
        rows = _COPY_BYTES // (part.nbytes // len(part))
        yield from zip(part.split(rows), place.split(rows), strict=True)


def _copy_bytes(source: Tensor, target: Tensor) -> None:
    """On one core. PyTorch would start a team of threads, and take the step loop's core too."""
    np.copyto(target.view(torch.uint8).numpy(), source.view(torch.uint8).numpy())


def open_stream(device: torch.device) -> Stream:
    return GpuStream(device) if device.type in ("cuda", "xpu") else Stream(device)
