"""The fields of a transformers config, from a file's metadata as llama.cpp understands it.

Every key of the architecture must be read here. One that is left over may change what the model
computes, so such a file is left to llama.cpp.
"""

from collections.abc import Callable
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.models.gguf.header import Header, NeedsLlamaCpp, damaged

Fields = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
_DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.", "mradermacher.")
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_UNROTATED = 1e29  # a factor above this stops a frequency
_SLIDING, _FULL = "sliding_attention", "full_attention"


def check_architecture(header: Header) -> None:
    if header.architecture not in _ARCHITECTURES:
        raise NeedsLlamaCpp(f"it has the architecture {header.architecture!r:.40}")


def config_fields(header: Header) -> Fields:
    """With `model_type`."""
    check_architecture(header)
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise NeedsLlamaCpp(f"it is of the type {kind!r:.40}")
    keys = _Keys(header)
    fields = _ARCHITECTURES[header.architecture](keys)
    if keys.unread:
        raise NeedsLlamaCpp(f"it has the key {min(keys.unread)!r:.80}")
    return fields


class _Keys:
    """Reads the keys of a file's architecture, and remembers which."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.unread = {key for key in header.metadata if not key.startswith(_DESCRIPTIVE)}
        self.layers = self.count("block_count")
        if header.architecture.startswith("qwen35"):  # its MTP head counts as a layer
            self.layers -= self.count("nextn_predict_layers", 0)
        if not 0 < self.layers <= len(header.tensors) or not self.has("blk.0.attn_norm.weight"):
            raise NeedsLlamaCpp("it lacks the tensors of its layers")

    def get(self, name: str, default: object = None) -> Any:
        self.unread.discard(key := self._key(name))
        if (value := self.header.metadata.get(key, default)) is None:
            raise damaged(self.header.path, f"it has no {key}")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        """Above 0, unless it is the default. A list must say the same for each layer."""
        value = self.get(name, default)
        if isinstance(value, list) and value:
            value = self.same(name, value)
        return int(self._valid(name, value, default, type(value) is int and 0 < value < 2**31))

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        is_valid = type(value) in (int, float) and isfinite(value) and value > 0
        return float(self._valid(name, value, default, is_valid))

    def of_layers(self, name: str, default: object = None) -> list[int]:
        value = self.get(name, default)
        values = value[: self.layers] if isinstance(value, list) else [value] * self.layers
        is_valid = len(values) == self.layers and all(isinstance(each, int) for each in values)
        return list(self._valid(name, values, None, is_valid))

    def same(self, name: str, values: list[Any]) -> Any:
        if len(set(values)) != 1:
            raise NeedsLlamaCpp(f"its {self._key(name)} differs between layers")
        return values[0]

    def expect(self, name: str, *known: object) -> None:
        if (value := self.get(name, known[0])) not in known:
            raise NeedsLlamaCpp(f"its {self._key(name)} is {value!r:.40}")

    def pass_over(self, *names: str) -> None:
        """For those that say nothing of this architecture's arithmetic."""
        self.unread -= set(map(self._key, names))

    def has(self, *tensors: str) -> bool:
        return any(name in self.header.tensors for name in tensors)

    def _key(self, name: str) -> str:
        return f"{self.header.architecture}.{name}"

    def _valid(self, name: str, value: Any, default: object, is_valid: bool) -> Any:
        if not is_valid and value != default:
            raise damaged(self.header.path, f"its {self._key(name)} is {value!r:.40}")
        return value


def _decoder(keys: _Keys, model_type: str, *, kv_heads: int = 0, rotated: int = 0) -> Fields:
    """What every architecture has."""
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    size = keys.count("attention.key_length", width // heads)
    keys.expect("attention.value_length", size)
    keys.expect("rope.dimension_count", rotated or size)
    keys.expect("attention.causal", True)
    keys.expect("nextn_predict_layers", keys.count("block_count") - keys.layers)
    keys.pass_over("vocab_size", "rope.scaling.finetuned")
    if not (embedding := keys.header.tensors.get("token_embd.weight")):
        raise NeedsLlamaCpp("it lacks the tensor token_embd.weight")
    tokens = keys.header.metadata.get("tokenizer.ggml.tokens")
    return {
        "model_type": model_type,
        "vocab_size": len(tokens) if isinstance(tokens, list) else embedding.shape[0],
        "hidden_size": width,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or keys.count("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": not keys.has("output.weight"),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _dense(keys: _Keys, model_type: str, rotated: int = 0) -> Fields:
    keys.expect("expert_count", 0)
    keys.expect("expert_used_count", 0)
    inner = keys.count("feed_forward_length")
    return _decoder(keys, model_type, rotated=rotated) | {"intermediate_size": inner}


def _experts(keys: _Keys, count: str = "num_experts", used: str = "num_experts_per_tok") -> Fields:
    keys.pass_over("feed_forward_length")
    keys.expect("expert_gating_func", 1)  # softmax
    fields = {count: keys.count("expert_count"), used: keys.count("expert_used_count")}
    if fields[used] > fields[count]:
        raise damaged(keys.header.path, "it uses more experts than it has")
    return fields


def _rope(keys: _Keys) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 1e4)}
    keys.expect("rope.scaling.type", "linear", "yarn", "none")
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", 0) or keys.number("rope.scale_linear", 0) or 1
    trained = keys.count("rope.scaling.original_context_length", 0) or keys.count("context_length")
    # llama.cpp takes these values whatever the file says.
    keys.expect("rope.scaling.yarn_beta_fast", 32)
    keys.expect("rope.scaling.yarn_beta_slow", 1)
    truncates = keys.get("rope.scaling.yarn_truncate", keys.header.architecture != "gpt-oss")
    if kind == "none" or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= {"original_max_position_embeddings": trained, "truncate": bool(truncates)}
    return rope


def _rope_factors(keys: _Keys, fields: Fields) -> NDArray[np.float32]:
    """What divides each frequency."""
    stored = keys.header.tensors.get(ROPE_FACTORS)
    is_plain = fields["rope_parameters"]["rope_type"] == "default"
    if not (
        is_plain and stored and (stored.kind, stored.shape) == ("F32", (fields["head_dim"] // 2,))
    ):
        raise NeedsLlamaCpp(f"its {ROPE_FACTORS} is not of the usual kind")
    return np.fromfile(stored.file, "<f4", stored.shape[0], offset=stored.offset)


def _layer_types(keys: _Keys, period: int) -> list[str]:
    name = "attention.sliding_window_pattern"
    if isinstance(keys.get(name, period), list):
        return [_SLIDING if slides else _FULL for slides in keys.of_layers(name)]
    period = keys.count(name, period)
    return [_SLIDING if (number + 1) % period else _FULL for number in range(keys.layers)]


def _llama(keys: _Keys) -> Fields:
    if keys.count("expert_count", 0):
        fields = _decoder(keys, "mixtral") | _experts(keys, "num_local_experts")
        fields["intermediate_size"] = keys.count("feed_forward_length")
    else:
        fields = _dense(keys, "llama")
        fields["attention_bias"] = keys.has("blk.0.attn_output.bias")
        fields["mlp_bias"] = keys.has("blk.0.ffn_down.bias")
    if keys.has(ROPE_FACTORS):
        fields["rope_parameters"] |= _llama3_rope(_rope_factors(keys, fields), fields)
    return fields


def _llama3_rope(factors: NDArray[np.float32], fields: Fields) -> Fields:
    """The converter keeps only the result of Llama 3's recipe. Its one free number is the last."""
    low, high, trained = _LLAMA3.values()
    frequencies = fields["rope_parameters"]["rope_theta"] ** -(
        np.arange(len(factors)) / len(factors)
    )
    kept = ((trained * frequencies / (2 * np.pi) - low) / (high - low)).clip(0, 1)
    factor = float(factors[-1])
    if not (factor >= 1 and np.allclose(factors * (kept + (1 - kept) / factor), 1, 1e-4)):
        raise NeedsLlamaCpp(f"its {ROPE_FACTORS} is not Llama 3's")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3}


def _qwen3_moe(keys: _Keys) -> Fields:
    keys.pass_over("expert_shared_feed_forward_length")
    inner = keys.count("expert_feed_forward_length")
    fields = _decoder(keys, "qwen3_moe") | _experts(keys)
    return fields | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _qwen35(keys: _Keys) -> Fields:
    rotated = keys.count("rope.dimension_count")
    if keys.header.architecture == "qwen35":
        fields = _dense(keys, "qwen3_5_text", rotated)
    else:
        fields = _decoder(keys, "qwen3_5_moe_text", rotated=rotated) | _experts(keys)
        fields["moe_intermediate_size"] = keys.count("expert_feed_forward_length")
        fields["shared_expert_intermediate_size"] = keys.count("expert_shared_feed_forward_length")
    keys.pass_over("rope.dimension_sections")  # text has the same position on every axis
    fields["rope_parameters"]["partial_rotary_factor"] = rotated / fields["head_dim"]
    period = keys.count("full_attention_interval", 4)
    usual = [(number + 1) % period for number in range(keys.layers)]
    recurrent = keys.of_layers("attention.recurrent_layers", usual)
    heads, key_heads = keys.count("ssm.time_step_rank"), keys.count("ssm.group_count")
    if heads % key_heads:
        raise damaged(keys.header.path, "its key heads do not divide its value heads")
    return fields | {
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
    }


def _gemma2(keys: _Keys) -> Fields:
    fields = _dense(keys, "gemma2")
    return fields | {
        "layer_types": _layer_types(keys, 2),
        "sliding_window": keys.count("attention.sliding_window", 4096),
        "query_pre_attn_scalar": _query_scalar(fields, largest=46),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30),
    }


def _gemma3(keys: _Keys) -> Fields:
    fields, window = _dense(keys, "gemma3_text"), keys.count("attention.sliding_window", 0)
    return fields | {
        "layer_types": _layer_types(keys, 6) if window else [_FULL] * keys.layers,
        "sliding_window": window or None,
        "rope_parameters": {_FULL: fields["rope_parameters"], _SLIDING: _sliding_rope(keys)},
        "query_pre_attn_scalar": _query_scalar(fields, largest=62),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _query_scalar(fields: Fields, largest: int) -> int:
    """No file states it. The model of 27B has its own, and is known by its number of layers."""
    is_27b = fields["num_hidden_layers"] == largest
    share = fields["hidden_size"] // fields["num_attention_heads"]
    return int(share if is_27b else fields["head_dim"])


def _sliding_rope(keys: _Keys) -> Fields:
    return {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)}


def _gemma4(keys: _Keys) -> Fields:
    types, name = _layer_types(keys, 6), "attention.head_count_kv"
    own = keys.layers - keys.count("attention.shared_kv_layers", 0)
    if types[-1] != _FULL or (
        own < keys.layers and types[max(own - 2, 0) : own] != [_SLIDING, _FULL]
    ):
        raise NeedsLlamaCpp("its sliding and full layers are not in the usual order")
    counts = list(zip(types, keys.of_layers(name), strict=True))
    sliding, full = (
        keys.same(name, [n for t, n in counts if t == kind]) for kind in (_SLIDING, _FULL)
    )
    fields, size = (
        _decoder(keys, "gemma4_text", kv_heads=sliding),
        keys.count("attention.key_length_swa"),
    )
    keys.expect("attention.value_length_swa", size)
    keys.expect("rope.dimension_count_swa", size)
    factors = _rope_factors(keys, fields)
    rotated = int((factors == 1).sum())
    if not (factors[rotated:] > _UNROTATED).all():
        raise NeedsLlamaCpp(f"its {ROPE_FACTORS} is not Gemma 4's")
    rope = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(factors)}
    first = types.index(_FULL)
    return (
        fields
        | _gemma4_mlp(keys)
        | {
            "layer_types": types,
            "sliding_window": keys.count("attention.sliding_window"),
            "rope_parameters": {
                _FULL: fields["rope_parameters"] | rope,
                _SLIDING: _sliding_rope(keys),
            },
            "head_dim": size,
            "global_head_dim": fields["head_dim"],
            "num_global_key_value_heads": full,
            "attention_k_eq_v": not keys.has(
                f"blk.{first}.attn_v.weight", f"blk.{first}.attn_qkv.weight"
            ),
            "num_kv_shared_layers": keys.layers - own,
            "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": fields["vocab_size"],
            "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        }
    )


def _gemma4_mlp(keys: _Keys) -> Fields:
    """The layers that have no K/V of their own may be twice as wide."""
    widths = keys.of_layers("feed_forward_length")
    fields = {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] == 2 * widths[0]}
    if not keys.count("expert_count", 0):
        keys.pass_over("expert_used_count", "expert_feed_forward_length")
        return fields
    inner = keys.count("expert_feed_forward_length")
    fields |= _experts(keys, used="top_k_experts")
    return fields | {"enable_moe_block": True, "moe_intermediate_size": inner}


def _gpt_oss(keys: _Keys) -> Fields:
    fields = _decoder(keys, "gpt_oss") | _experts(keys, "num_local_experts")
    keys.expect("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    return fields | {
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "layer_types": _layer_types(keys, 2),
        "sliding_window": keys.count("attention.sliding_window"),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys], Fields]] = {
    "llama": _llama,
    "qwen2": lambda keys: _dense(keys, "qwen2"),
    "qwen3": lambda keys: _dense(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
