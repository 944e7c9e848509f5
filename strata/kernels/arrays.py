"""Where a caller's array lies and how it is laid out, learnt without copying it."""

import sys
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.errors import InputError
from strata.kernels import dlpack
from strata.kernels.window import Array

HOST = "cpu"
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "uint32": 4}
LOGIT_TYPES = ("float32", "float16", "bfloat16")
MASK_TYPES = ("int32", "uint32")


@dataclass(slots=True)
class View:
    """A two-dimensional array. Strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    """`cpu`, or a kind and an index: `cuda:0`, `hip:0`, `xpu:0`."""
    source: Array
    owner: object = None
    """Keeps the memory alive, where `source` alone may not."""
    first_row: int = 0
    """Within `source`."""

    def rows(self, first: int, count: int) -> "View":
        address = self.address + first * self.strides[0] * ITEM_BYTES[self.dtype]
        shape = (count, self.shape[1])
        return replace(self, address=address, shape=shape, first_row=self.first_row + first)


def view_of(name: str, array: Array, dtypes: tuple[str, ...], stream: int | None = None) -> View:
    """Describe `array`, or refuse it by `name`. DLPack makes `stream` wait for its producer."""
    view = _describe(name, array, stream)
    if view.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(dtypes)}, not {view.dtype}: convert it")
    if len(view.shape) != 2:
        raise InputError(f"{name} must have 2 dimensions, rows first, not shape {view.shape}")
    return view


def host_bits(view: View) -> NDArray[Any]:
    """The array in host memory, copied only if it lies elsewhere. bfloat16 comes as uint16."""
    if view.device != HOST:
        source = view.source
        copy = _from_torch(source.cpu()) if _is_tensor(source) else _from_dlpack(source, copy=True)
        view = copy.rows(view.first_row, view.shape[0])
    item_bytes = ITEM_BYTES[view.dtype]
    layout = {
        "version": 3,
        "data": (view.address, False),
        "shape": view.shape,
        "strides": tuple(stride * item_bytes for stride in view.strides),
        "typestr": np.dtype("uint16" if view.dtype == "bfloat16" else view.dtype).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout, view=view))


def widen(bits: NDArray[Any]) -> NDArray[np.float32]:
    """What `host_bits` gave, as float32. Every value converts exactly."""
    if bits.dtype == np.uint16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.astype(np.float32, copy=False)


def to_host(logits: Array) -> NDArray[np.float32]:
    """Logits from any device as float32. The result may share memory with host logits."""
    return widen(host_bits(view_of("logits", logits, LOGIT_TYPES)))


def producer_stream(array: Array) -> int:
    """The CUDA or HIP stream on which the array's library now queues work. 0 is the default."""
    if _is_tensor(array) and array.is_cuda:
        # What Triton uses too: the public call builds a Stream, which takes ten times as long.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device()))
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(array.device.id).ptr)
    return 0


def _is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _describe(name: str, array: Array, stream: int | None) -> View:
    if isinstance(array, View):
        return array
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    if _is_tensor(array):
        return _from_torch(array)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream=stream)
    kind = type(array).__name__
    raise InputError(f"{name} must be a NumPy array or an array that speaks DLPack, not {kind}")


def _from_numpy(array: NDArray[Any]) -> View:
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
    return View(array.ctypes.data, array.shape, strides, _type_name(array.dtype), HOST, array)


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, slowly


def _from_torch(tensor: Any) -> View:
    # Several times quicker than DLPack, which also refuses a tensor that requires a gradient.
    dtype, device = _torch_names(tensor.dtype, tensor.device)
    return View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype, device, tensor)


@cache
def _torch_names(dtype: Any, device: Any) -> tuple[str, str]:
    kind = "hip" if sys.modules["torch"].version.hip else "cuda"
    return str(dtype).removeprefix("torch."), str(device).replace("cuda", kind)


def _from_dlpack(array: Array, stream: int | None = None, copy: bool = False) -> View:
    capsule = dlpack.export_to_host(array) if copy else dlpack.export(array, stream)
    return View(*dlpack.describe(capsule), source=array, owner=capsule)
