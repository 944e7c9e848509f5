"""Chooses the runner for a GGUF file. PyTorch is imported only where it may be the one."""

import gc
import logging
from importlib.util import find_spec

from strata.config import Config
from strata.errors import InputError, ModelError, OutOfMemoryError
from strata.kernels.hardware import list_gpus, may_have_gpu, torch_mismatch, why_unusable
from strata.models.gguf import library
from strata.models.gguf.configs import check_architecture
from strata.models.gguf.files import locate
from strata.models.gguf.header import NeedsLlamaCpp, read_header
from strata.models.gguf.loading import load_runner
from strata.models.protocol import Model

_log = logging.getLogger(__name__)

_USEFUL_CONTEXT = 4096  # with room for less, it is better to leave some weights in RAM


def load_gguf(options: Config) -> Model:
    if options.runner == "llama.cpp":
        return load_runner(options)
    if options.runner == "pytorch" or options.layer_split is not None:
        return _as_told(options)
    return _best(options)


def _as_told(options: Config) -> Model:
    flag = "--runner pytorch" if options.runner == "pytorch" else "--layer-split"
    if other := _flag_of_llama_cpp(options):
        raise InputError(f"{other} is for llama.cpp, so it cannot go with {flag}")
    try:
        return _on_pytorch(options)
    except NeedsLlamaCpp as reason:
        raise ModelError(
            f"{options.model} needs llama.cpp, because {reason}: leave out {flag}"
        ) from None


def _best(options: Config) -> Model:
    flag = _flag_of_llama_cpp(options)
    if not (reason := f"{flag} asks for it" if flag else _against_device(options)):
        try:
            return _on_gpu(options)
        except NeedsLlamaCpp as refusal:
            reason = str(refusal)
        except OutOfMemoryError:
            if not _has_llama_cpp():
                raise
            reason = "one GPU does not hold it with its KV cache"
        _release_gpu()
    library.needed_because(options.model, reason)
    model = load_runner(options)
    _log.info(f"{options.model} runs on llama.cpp, because {reason}")
    return model


def _on_gpu(options: Config) -> Model:
    from strata.models.pytorch.devices import overflows_float16

    architecture = read_header(locate(options.model)).architecture
    if options.dtype == "float16" and overflows_float16(architecture):
        raise NeedsLlamaCpp("on the fast path --dtype float16 is also the type of activations")
    model = _on_pytorch(options, _USEFUL_CONTEXT if _has_llama_cpp() else 0)
    if _unpacks_slowly(model) and _has_llama_cpp() and library.gpus():
        model.close()
        raise NeedsLlamaCpp("the fast path's matmul failed its trial on this GPU")
    _log.info(f"{options.model} runs on Strata's fast path, because {model.device} holds it")
    return model


def _unpacks_slowly(model: Model) -> bool:
    from strata.models.pytorch.runner import Runner

    return isinstance(model, Runner) and any("project" not in each.fused for each in model.parts)


def _on_pytorch(options: Config, least_context: int = 0) -> Model:
    check_architecture(header := read_header(locate(options.model)))
    from strata.models.pytorch.gguf.file import load_file

    return load_file(header, options, least_context)


def _flag_of_llama_cpp(options: Config) -> str | None:
    given = {
        "--gpu-layers": options.gpu_layers is not None,
        "--cpu-moe": options.cpu_moe,
        "--kv-dtype q4_0": options.kv_dtype == "q4_0",
    }
    return next((flag for flag, is_given in given.items() if is_given), None)


def _against_device(options: Config) -> str | None:
    """Why the fast path would not be fast here."""
    asked = (options.device or "auto").strip().lower()
    if asked == "cpu" or (asked == "auto" and not may_have_gpu()):
        return "it is to run on the CPU, where --runner pytorch is slow"
    import torch

    gpus = [gpu for gpu in list_gpus(torch) if asked in ("auto", gpu) or gpu == f"{asked}:0"]
    if all(why_unusable(torch, gpu) for gpu in gpus):
        missing = "PyTorch finds no GPU" if asked == "auto" else f"PyTorch has no {asked!r:.40}"
        return torch_mismatch(torch) or missing
    if not find_spec("triton") and _has_llama_cpp() and library.gpus():
        return "the fast path's kernels need Triton"
    return None


def _has_llama_cpp() -> bool:
    """Without starting it, since a GPU build would take memory of the card."""
    return find_spec("llama_cpp") is not None


def _release_gpu() -> None:
    import torch

    gc.collect()
    for gpus in torch.cuda, torch.xpu:
        if gpus.is_initialized():
            gpus.empty_cache()
