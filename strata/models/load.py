"""Loads a model, and imports only what its kind of file needs."""

from strata.config import Config
from strata.errors import InputError
from strata.models.names import is_gguf
from strata.models.protocol import Model


def load_model(options: Config) -> Model:
    if is_gguf(options.model):
        from strata.models.choice import load_gguf

        return load_gguf(options)
    if options.runner == "llama.cpp":
        raise InputError(f"--runner llama.cpp is for GGUF files, and {options.model} is not one")

    from strata.models.pytorch import loading

    return loading.load_model(options)
