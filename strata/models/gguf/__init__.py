"""GGUF files, run by llama.cpp. Importing this package loads neither llama.cpp nor PyTorch."""

from strata.models.gguf.names import is_gguf

__all__ = ["is_gguf"]
