"""A decode runtime for language models. The names here are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strata.core.loops.breaker import LoopBreaker
    from strata.errors import (
        BackendError,
        ContextError,
        InputError,
        ModelError,
        NonFiniteError,
        StrataError,
    )
    from strata.kernels.history import History
    from strata.kernels.sampler import Plan, Sampler
    from strata.kernels.window import Logprobs, Picks, Status, Verdict
    from strata.llm import LLM, Reply, Stream, TokenLogprob, ToolCall
    from strata.sampling import Sampling

__all__ = [
    "LLM",
    "BackendError",
    "ContextError",
    "History",
    "InputError",
    "Logprobs",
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
    "TokenLogprob",
    "ToolCall",
    "Verdict",
]

# Loaded on first use, so that `import strata` costs neither NumPy nor PyTorch.
_HOMES = ("errors", "sampling", "core.loops.breaker", "kernels.window", "kernels.sampler", "llm")


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():  # the lightest first
        if hasattr(module := import_module(f"strata.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'strata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
