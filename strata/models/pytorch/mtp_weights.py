"""Finds a multi-token-prediction head in a checkpoint, and makes transformers' modules of it.

transformers leaves these tensors out of a model. The head's layer and last norm are those of a
model with one layer, so they are loaded as one: then its loader stacks the experts.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from strata.models.pytorch import checkpoint

_LAYER, _NORM = "model.layers.0.", "model.norm."
_QWEN = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.norm.": _NORM,
    "mtp.layers.0.": _LAYER,
}
_DEEPSEEK = {
    "model.layers.{}.enorm.": "enorm.",
    "model.layers.{}.hnorm.": "hnorm.",
    "model.layers.{}.eh_proj.": "eh_proj.",
    "model.layers.{}.shared_head.norm.": _NORM,
    "model.layers.{}.": _LAYER,
}
# Other families use the same names for other recipes.
_PREFIXES = {
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _QWEN),
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm4_moe_lite"], _DEEPSEEK),
}
_SHARED = ("embed_tokens.weight", "head.weight")  # the model's own serve, so copies are not read

ReadTensors: TypeAlias = Callable[[Callable[[str], bool]], Mapping[str, Tensor]]
"""Gives those of a checkpoint's tensors whose names pass a test."""


class UnfitHead(Exception):
    """Says why a head cannot be used, as a clause that follows "because"."""


def read(model: Any, read_tensors: ReadTensors) -> nn.ModuleDict | None:
    """In host memory. `model` needs no weights."""
    if not (prefixes := _prefixes(model)):
        return None
    tensors = read_tensors(
        lambda name: name.startswith(tuple(prefixes)) and not name.endswith(_SHARED)
    )
    return modules_of(tensors, model)


def modules_of(tensors: Mapping[str, Tensor], model: Any) -> nn.ModuleDict | None:
    """From tensors under a checkpoint's names. None if no head is among them."""
    prefixes, renamed = _prefixes(model), {}
    for name, tensor in tensors.items():
        if prefix := next(filter(name.startswith, prefixes), None):
            renamed[prefixes[prefix] + name.removeprefix(prefix)] = tensor
    if all(name.startswith(_LAYER) for name in renamed):
        return None  # at most a layer that the config has cut off
    config = of_one_layer(model.config.get_text_config())
    decoder, unfit = _loaded(type(model), config, renamed, model.dtype)
    modules = inputs_of(decoder)
    shapes = {name: weight.shape for name, weight in modules.state_dict().items()}
    unfit |= {n for n, shape in shapes.items() if n not in renamed or renamed[n].shape != shape}
    if unfit:
        name = min(unfit)
        stored, ours = next(pair for pair in prefixes.items() if name.startswith(pair[1]))
        raise UnfitHead(
            f"{len(unfit)} of its tensors are missing or do not have the shape that config.json "
            f"gives, such as {stored}{name.removeprefix(ours)}"
        )
    modules.load_state_dict({name: renamed[name].to(model.dtype) for name in shapes}, assign=True)
    return with_layer(modules, decoder)


def inputs_of(decoder: Any) -> nn.ModuleDict:
    """The modules that come before a head's layer, with no weights."""
    width, norm = decoder.config.hidden_size, type(decoder.norm)
    with torch.device("meta"):
        modules = {name: norm(width, decoder.config.rms_norm_eps) for name in ("enorm", "hnorm")}
        return nn.ModuleDict(modules | {"eh_proj": nn.Linear(2 * width, width, bias=False)})


def with_layer(modules: nn.ModuleDict, decoder: Any) -> nn.ModuleDict:
    modules.update({"layer": decoder.layers[0], "norm": decoder.norm, "rotary": decoder.rotary_emb})
    return modules.requires_grad_(False)


def _prefixes(model: Any) -> dict[str, str]:
    """The starts of a checkpoint's names, and what replaces each. The first that fits counts."""
    config = model.config.get_text_config()
    known = _PREFIXES.get(config.model_type, {})
    return {stored.format(config.num_hidden_layers): ours for stored, ours in known.items()}


def of_one_layer(config: Any) -> Any:
    """With full attention, the last layer's MLP or MoE, and next to no vocabulary."""
    config = copy.deepcopy(config)
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"]
    if getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = config.mlp_layer_types[-1:]
    if getattr(config, "first_k_dense_replace", None):
        config.first_k_dense_replace = int(config.first_k_dense_replace >= config.num_hidden_layers)
    config.num_hidden_layers, config.vocab_size, config.tie_word_embeddings = 1, 1, False
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    return config


def _loaded(
    kind: Any, config: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> tuple[Any, set[str]]:
    """The decoder, and the names of the tensors that it did not get."""
    row = torch.zeros(1, config.hidden_size)
    given = {name: tensor for name, tensor in tensors.items() if name.startswith((_LAYER, _NORM))}
    try:
        with checkpoint.reporting(progress=False):
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=given | {"model.embed_tokens.weight": row, "lm_head.weight": row},
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except RuntimeError as error:
        raise UnfitHead("its experts are incomplete or differ in shape") from error
    return model.get_decoder(), checkpoint.filled_at_random(report)
