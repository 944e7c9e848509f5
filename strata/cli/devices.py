"""`strata devices`: what can run here, and what would mend the rest."""

import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from strata.errors import BackendError


def command() -> None:
    """List each backend's devices, or why it is unavailable and how to mend that."""
    from strata.kernels.backends import backend_names
    from strata.models.gguf.library import describe_build

    on_torch = _torch_lines()  # first, as in a load: on ROCm, PyTorch must start before the others
    sections = {name: _backend_lines(name) for name in backend_names()}
    for_gguf = ["the fast path: on a GPU that PyTorch can use", f"llama.cpp: {describe_build()}"]
    sections |= {"PyTorch": on_torch, "GGUF": for_gguf, "System": _system_lines()}
    width = max(map(len, sections))
    for name, lines in sections.items():
        for number, line in enumerate(lines):
            print(f"{'' if number else name:{width}}  {line}")


def _backend_lines(name: str) -> Sequence[str]:
    from strata.kernels.backends import REFERENCE, load_vendor

    try:
        devices = ["CPU"] if name == REFERENCE else load_vendor(name).devices()
    except BackendError as error:
        return [f"unavailable: {error}"]
    return [f"{index}: {device}" for index, device in enumerate(devices)]


def _torch_lines() -> list[str]:
    from strata.kernels.hardware import list_gpus, torch_build, torch_mismatch

    try:
        import torch
    except (ImportError, OSError) as error:
        return [f"unavailable: {error}: pip install --force-reinstall torch"]
    lines = [f"{torch.__version__}, {torch_build(torch)} build"]
    if gpus := list_gpus(torch):
        return [*lines, *(_gpu_line(torch, gpu) for gpu in gpus)]
    return [*lines, *filter(None, [torch_mismatch(torch)])]


def _gpu_line(torch: Any, gpu: str) -> str:
    from strata.kernels.hardware import why_unusable

    if reason := why_unusable(torch, gpu):
        return f"{gpu}: unusable: {reason}"
    card = torch.get_device_module(torch.device(gpu)).get_device_properties(gpu)
    if gpu.startswith("xpu"):
        kind = f"driver {card.driver_version}"
    else:
        kind = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return f"{gpu}: {card.name} ({kind}, {card.total_memory / 2**30:.1f} GiB)"


def _system_lines() -> list[str]:
    """What a report of a fault needs. Triton's package has another name for each vendor."""
    owners = metadata.packages_distributions()
    names = ["strata-decode", "transformers", *owners.get("triton", ())]
    versions = [f"{name} {metadata.version(name)}" for name in dict.fromkeys(names)]
    missing = [] if "triton" in owners else ["no Triton, so a GPU runs the plain operators"]
    system = f"{platform.platform()}, Python {platform.python_version()}"
    return [system, ", ".join([*versions, *missing])]
