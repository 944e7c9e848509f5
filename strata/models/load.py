"""Chooses the runner for a model."""

from strata.errors import InputError
from strata.models import gguf
from strata.models.protocol import Model, ModelOptions


def load_model(options: ModelOptions) -> Model:
    for name, value in ("slots", options.slots), ("context", options.context):
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"{name} must be a whole number, 1 or more, not {value!r:.40}")
    if gguf.is_gguf(options.model):
        return gguf.load_model(options)

    from strata.models.pytorch import loading  # imports PyTorch, which a GGUF file never needs

    return loading.load_model(options)
