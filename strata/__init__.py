"""A decode runtime for language models. The names here are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strata.core.loop_breaker import LoopBreaker
    from strata.engine.llm import LLM, Reply, Stream
    from strata.errors import BackendError, InputError, ModelError, NonFiniteError, StrataError
    from strata.kernels.sampler import Picks, Plan, Sampler
    from strata.kernels.window import Status, Verdict
    from strata.sampling import Sampling

__all__ = [
    "LLM",
    "BackendError",
    "InputError",
    "LoopBreaker",
    "ModelError",
    "NonFiniteError",
    "Picks",
    "Plan",
    "Reply",
    "Sampler",
    "Sampling",
    "Status",
    "StrataError",
    "Stream",
    "Verdict",
]

# Loaded on first use, so that `import strata` costs neither NumPy nor PyTorch.
_HOMES = {
    "strata.core.loop_breaker": ("LoopBreaker",),
    "strata.engine.llm": ("LLM", "Reply", "Stream"),
    "strata.errors": ("BackendError", "InputError", "ModelError", "NonFiniteError", "StrataError"),
    "strata.kernels.sampler": ("Picks", "Plan", "Sampler"),
    "strata.kernels.window": ("Status", "Verdict"),
    "strata.sampling": ("Sampling",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'strata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
