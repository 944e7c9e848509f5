"""Imports llama-cpp-python, keeps its chatter off the terminal, and says which build it is."""

import ctypes
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from strata.errors import ModelError
from strata.kernels.hardware import gpu_makers

OLDEST_VERSION = (0, 3, 38)

_INSTALL = "install Strata's `gguf` extra, or run: pip install --upgrade llama-cpp-python"
_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_GPU_TYPES = (1, 2)  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU

_log = logging.getLogger(__name__)
_errors: deque[str] = deque(maxlen=16)
_listeners: list[list[str]] = []


class NativeError(ModelError):
    """llama.cpp could not make something. The message is what it logged."""


@cache
def llama() -> Any:
    """The module `llama_cpp`, ready for use."""
    try:
        module = import_module("llama_cpp")
    except ImportError:
        raise ModelError(f"llama-cpp-python is not installed: {_INSTALL}") from None
    except (OSError, RuntimeError) as error:  # a GPU build whose vendor libraries are missing
        raise ModelError(f"llama-cpp-python is installed but does not load: {error}") from error
    if tuple(map(int, re.findall(r"\d+", module.__version__))) < OLDEST_VERSION:
        raise ModelError(f"llama-cpp-python {module.__version__} is too old: {_INSTALL}")
    module.llama_log_set(_LOG_CALLBACK, None)
    module.llama_backend_init()
    return module


def needed_because(model: object, reason: object) -> None:
    """Where llama.cpp cannot be had, the error says why this model needs it."""
    try:
        llama()
    except ModelError as error:
        raise ModelError(f"{model} needs llama.cpp, because {reason}. But {error}") from None


def create(constructor: Callable[..., int | None], *arguments: object) -> int:
    """Call a slow constructor that returns null on failure."""
    _errors.clear()
    # On the main thread, a Ctrl-C would be raised inside the log callback, and lost there.
    with ThreadPoolExecutor(1) as thread:
        handle = thread.submit(constructor, *arguments).result()
    if not handle:
        raise NativeError(logged_errors())
    return handle


def logged_errors() -> str:
    """The errors logged since the last call, without the C++ function names before them."""
    lines = [re.sub(r"^\w+: ", "", line) for line in _errors]
    _errors.clear()
    return "; ".join(dict.fromkeys(lines)) or "llama.cpp gave no reason"


def describe_build() -> str:
    """One line for `strata devices`: which llama.cpp is installed, or how to get one."""
    try:
        version = llama().__version__
    except ModelError as error:
        return f"unavailable: {error}"
    devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in gpus())
    backends = _accelerator_backends()
    if not backends:
        return f"llama-cpp-python {version}, CPU build"
    return f"llama-cpp-python {version}, {' + '.join(backends)} build: {devices or 'no GPU found'}"


def warn_of_idle_gpu() -> None:
    """For where a model ends on the CPU though nobody asked for that."""
    if makers := gpu_makers():
        _log.warning(
            f"running on the CPU: there is an {makers[0].name} GPU, but llama.cpp cannot use it "
            f"({describe_build()}): install the build of llama-cpp-python for that card"
        )


class Gpu(NamedTuple):
    name: str
    description: str
    handle: int

    def free_bytes(self) -> int | None:
        """None if its driver does not tell."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _backend("dev_memory", None, self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value if total.value else None


def gpus() -> list[Gpu]:
    """Those that llama.cpp uses: the ones built into a processor only where there is no other."""
    devices = [_backend("dev_get", ctypes.c_void_p, index) for index in range(_count("dev"))]
    cards, built_in = (
        [each for each in devices if _backend("dev_type", ctypes.c_int, each) == kind]
        for kind in _GPU_TYPES
    )
    return [
        Gpu(_text("dev_name", device), _text("dev_description", device), device)
        for device in cards or built_in
    ]


@contextmanager
def logged_lines() -> Iterator[list[str]]:
    """Collects all that llama.cpp logs meanwhile."""
    lines: list[str] = []
    _listeners.append(lines)
    try:
        yield lines
    finally:
        _listeners[:] = [each for each in _listeners if each is not lines]


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A function of ggml's, which llama-cpp-python does not bind, with these C types."""
    library = next(each for each in _ggml_libraries() if hasattr(each, name))
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def _accelerator_backends() -> list[str]:
    registries = [_backend("reg_get", ctypes.c_void_p, index) for index in range(_count("reg"))]
    names = [_text("reg_name", registry) for registry in registries]
    return [name for name in dict.fromkeys(names) if name not in ("CPU", "RPC")]


def _count(kind: str) -> int:
    return int(_backend(f"{kind}_count", ctypes.c_size_t))


def _text(function: str, handle: int) -> str:
    return str(_backend(function, ctypes.c_char_p, handle).decode(errors="replace"))


def _backend(function: str, result: Any, *arguments: object) -> Any:
    """Each argument is pointer-sized."""
    return ggml(f"ggml_backend_{function}", result, *[ctypes.c_void_p] * len(arguments))(*arguments)


def _ggml_libraries() -> Iterator[Any]:
    """Linux finds a function in the libraries that one depends on. Windows must be told.

    llama.cpp's own comes first, since a wheel holds each library again under a second name.
    """
    yield llama().llama_cpp._lib
    module = import_module("llama_cpp._ggml")
    yield module.libggml
    yield module.ctypes_ext.load_shared_library("ggml-base", module.libggml_base_path)


def _on_log(level: int, text: bytes, _user_data: int | None) -> None:
    line = " ".join(text.decode(errors="replace").split())
    _log.debug("%s", line)
    for lines in _listeners:
        lines.append(line)
    if level == _ERROR_LEVEL:
        _errors.append(line)


_LOG_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_on_log)
