"""GGUF files, run by llama.cpp. Importing this package loads neither llama.cpp nor PyTorch."""

from typing import TYPE_CHECKING

from strata.models.gguf.library import describe_build
from strata.models.gguf.names import is_gguf

if TYPE_CHECKING:
    from strata.models.protocol import Model, ModelOptions

__all__ = ["describe_build", "is_gguf", "load_model"]


def load_model(options: "ModelOptions") -> "Model":
    from strata.models.gguf.loading import load_runner

    return load_runner(options)
