"""Finds each of a model's weights in a file, and undoes what llama.cpp's converter did to it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from strata.errors import ModelError
from strata.models.gguf.configs import ROPE_FACTORS
from strata.models.gguf.header import Header, NeedsLlamaCpp, Stored
from strata.models.gguf.tensors import layer_of
from strata.models.pytorch.gguf.blocks import FLOATS, READERS
from strata.models.pytorch.gguf.reading import Heads, read
from strata.models.pytorch.quant.filling import Source
from strata.models.pytorch.quant.layouts import Weight, join, unpacked

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# Within a layer: those that the converter renames before it asks `gguf`'s table.
_RENAMED = {
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
}
# Their norms multiply by one more than the weight, and the file holds that sum.
_CENTRED_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")
# Matrices that read the same input, which some files hold as one.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class Tensors:
    """Raises `NeedsLlamaCpp` for a tensor that is missing, left over, or of an unknown type."""

    def __init__(self, header: Header, config: Any) -> None:
        self._header, self._config = header, config
        kind = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
        self._table = gguf.get_tensor_name_map(kind, 1)
        self._used = {ROPE_FACTORS} if header.architecture in ("llama", "gemma4") else set()

    def of_model(self, outline: Any) -> dict[str, Source]:
        slots = outline.state_dict()
        if self._config.tie_word_embeddings:
            del slots["lm_head.weight"]
        sources = self.sources(slots, self.name_of)
        if unknown := [n for n in self._header.tensors.keys() - self._used if not self._idle(n)]:
            raise NeedsLlamaCpp(f"it has the tensor {min(unknown)!r:.80}")
        return sources

    def sources(
        self, slots: Mapping[str, Tensor], name_of: Callable[[str], str]
    ) -> dict[str, Source]:
        names = {name: name_of(name) for name in slots}
        shapes = {names[name]: slot.shape for name, slot in slots.items()}
        return {name: self._source(stored, shapes) for name, stored in names.items()}

    def name_of(self, name: str, layer: int | None = None) -> str:
        """The file's name for one of the model's. `layer` replaces the number in it."""
        suffixes = ".weight", ".bias"
        if not (inner := _IN_LAYER.fullmatch(name)):
            return self._table.get_name(name, suffixes) or name
        found = self._table.get_name(f"model.layers.0.{inner[2]}", suffixes) or inner[2]
        found = _RENAMED.get(inner[2].removeprefix("mlp."), found.removeprefix("blk.0."))
        return f"blk.{inner[1] if layer is None else layer}.{found}"

    def _idle(self, name: str) -> bool:
        """An MTP head's, or K/V weights of a layer that reads another's cache."""
        layers, layer = self._config.num_hidden_layers, layer_of(name) or 0
        if layer >= layers:
            return layer < int(self._header.metadata[f"{self._header.architecture}.block_count"])
        shares = layer >= layers - getattr(self._config, "num_kv_shared_layers", 0)
        return shares and name.endswith((".attn_k.weight", ".attn_v.weight", ".attn_k_norm.weight"))

    def _source(self, name: str, shapes: Mapping[str, torch.Size]) -> Source:
        shape = shapes[name]
        if "_exps.weight" in name or "gate_up_exps" in name:
            return self._experts(name, shape)
        rows = self._rows(name, shape[0])
        if name not in self._header.tensors and (found := self._in_fused(name, shapes)):
            stored, own = found
            return partial(read, stored, rows=own if rows is None else own[rows])
        heads = self._value_heads() if name.endswith("ssm_out.weight") else ()
        source = partial(read, self._stored(name, shape), rows=rows, heads=heads)
        if name.endswith(".ssm_a"):
            return lambda device: unpacked(source(device), torch.float32).neg().log()
        is_norm = name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")
        if is_norm and self._header.architecture in _CENTRED_NORMS:
            return lambda device: unpacked(source(device), torch.float32) - 1
        return source

    def _in_fused(
        self, name: str, shapes: Mapping[str, torch.Size]
    ) -> tuple[Stored, Tensor] | None:
        """The tensor that holds this one, and its rows there."""
        own = _part_of(name)
        for whole, parts in _FUSED.items():
            if own in parts and (fused := name.replace(own, whole)) in self._header.tensors:
                widths = [shapes.get(name.replace(own, part), [0])[0] for part in parts]
                rows = torch.arange(sum(widths)).split(widths)[parts.index(own)]
                return self._stored(fused, [sum(widths), *shapes[name][1:]]), rows
        return None

    def _experts(self, name: str, shape: torch.Size) -> Source:
        """gpt-oss keeps its matrices transposed, with gates and values in turn."""
        is_oss, is_bias = self._header.architecture == "gpt-oss", name.endswith(".bias")
        experts, outputs, inputs = (*shape, 1) if is_bias else shape
        if is_oss and not is_bias:
            outputs, inputs = inputs, outputs
        names = [name]
        if "gate_up" in name and name not in self._header.tensors:
            names = [name.replace("gate_up", half) for half in ("gate", "up")]
        parts = [self._stored(each, [experts, outputs // len(names), inputs]) for each in names]
        order = _in_turn(1, 2, outputs // 2) if is_oss and "gate_up" in name else None
        if order is not None and not is_bias and len({part.kind for part in parts}) > 1:
            raise NeedsLlamaCpp(f"{' and '.join(names)} differ in type")

        def source(device: torch.device) -> Weight:
            weight = join([read(part, device) for part in parts], order)
            return weight.mT.reshape(shape) if is_oss and isinstance(weight, Tensor) else weight

        return source

    def _rows(self, name: str, count: int) -> Tensor | None:
        """The stored place of each row, if the converter moved them."""
        config, part = self._config, _part_of(name)
        if self._header.architecture == "llama" and part in ("attn_q", "attn_k"):
            return _in_turn(count // config.head_dim, config.head_dim // 2, 2)
        if not (heads := self._value_heads()):
            return None
        if part in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return torch.tensor(heads)
        if part in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # the values come last
            rows, size = torch.arange(count), config.linear_value_head_dim
            first = count - len(heads) * size
            return torch.cat([rows[:first], rows[first:].view(-1, size)[list(heads)].flatten()])
        return None

    def _value_heads(self) -> Heads:
        """transformers keeps those of a key head together, and ggml goes round the key heads."""
        keys = getattr(self._config, "linear_num_key_heads", 0)
        each = keys and self._config.linear_num_value_heads // keys
        return tuple(_in_turn(1, each, keys).tolist()) if each > 1 else ()

    def _stored(self, name: str, shape: Sequence[int]) -> Stored:
        """With the axes of one that `shape` has."""
        if not (stored := self._header.tensors.get(name)):
            raise NeedsLlamaCpp(f"it lacks the tensor {name}")
        if stored.kind not in FLOATS and stored.kind not in READERS:
            raise NeedsLlamaCpp(f"{name} is of the type {stored.kind}")
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"{self._header.path} contradicts its own metadata: {name} is "
                f"{[*stored.shape]}, not {[n for n in shape if n != 1]}"
            )
        if stored.kind not in FLOATS and shape[-1] == 1:
            raise NeedsLlamaCpp(f"{name} is of the type {stored.kind}")
        self._used.add(name)
        return stored._replace(shape=tuple(shape))


def _part_of(name: str) -> str:
    """`attn_q` of `blk.0.attn_q.weight`."""
    return name.split(".", 2)[-1].partition(".")[0]


def _in_turn(groups: int, runs: int, length: int) -> Tensor:
    """Within each group, the first of every run, then the second of every run, and so on."""
    return torch.arange(groups * runs * length).view(groups, runs, length).mT.flatten()
