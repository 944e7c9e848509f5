"""Finds the parts of a transformers model: its layers, and the towers that text never enters."""

from typing import Any

from torch import nn

from strata.errors import ModelError


class NotFast(Exception):
    """Says why a model cannot take the fast path, as a clause that follows "because"."""


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def holds_experts(module: nn.Module) -> bool:
    """In the form of transformers' experts interface that the operators know."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False)


def towers(model: Any) -> list[str]:
    """The modules of a multimodal model that are beside its decoder, such as a vision encoder."""
    if model.config.get_text_config() is model.config:
        return []
    kept = {*model.get_decoder().modules(), model.get_output_embeddings()}
    found: list[str] = []
    for name, module in model.named_modules():
        if kept.isdisjoint(module.modules()) and not name.startswith(tuple(f"{n}." for n in found)):
            found.append(name)
    return found


def text_only(model: Any) -> Any:
    for name in towers(model):
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    return model


def layers_of(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of decoder layers, and its name."""
    outside = tuple(f"{name}." for name in towers(model))
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and module and not f"{name}.".startswith(outside)
    ]
    if not lists:
        raise ModelError("the model's config.json describes no layers")
    return max(lists, key=lambda pair: weight_bytes(pair[1]))
