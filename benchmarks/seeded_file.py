"""Writes a GGUF file of random blocks at a published shape, for timing.

python -m benchmarks.seeded_file qwen3-8b Q4_K FILE
"""

import argparse
from functools import cache

import gguf
import numpy as np
import torch
import transformers

from tests.support import gguf_writer, seeded

ARCHITECTURES = {"qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
}
_DRAWN_ROWS = 4099  # repeated to fill a matrix; a prime, so that experts differ


def metadata_of(config, architecture):
    keys = {key: getattr(config, field, None) for key, field in _KEYS.items()}
    keys |= {"context_length": 131_072, "rope.freq_base": 1e6}
    if architecture == "qwen35":
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    named = {f"{architecture}.{key}": value for key, value in keys.items()}
    return (
        {"general.architecture": architecture} | named | gguf_writer.vocabulary(config.vocab_size)
    )


def shapes_of(config, architecture):
    with torch.device("meta"):
        slots = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, shapes = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, slot in slots.items():
        stem = f"blk.{name.split('.')[2]}." if name.startswith("model.layers.") else ""
        if name.endswith("experts.gate_up_proj"):
            half = slot.chunk(2, 1)[0].shape
            shapes |= {f"{stem}ffn_{part}_exps.weight": half for part in ("gate", "up")}
        elif name.endswith("experts.down_proj"):
            shapes[f"{stem}ffn_down_exps.weight"] = slot.shape
        elif name.endswith("dt_bias"):
            shapes[f"{stem}ssm_dt.bias"] = slot.shape
        else:
            shapes[names.get_name(name, (".weight", ".bias"))] = slot.squeeze().shape
    return shapes


@cache
def _rows(kind, inputs):
    return gguf_writer.blocks(kind, (_DRAWN_ROWS, inputs))


class _Repeated:
    """As much of an array as the writer needs. Its bytes are made only as they are written."""

    def __init__(self, rows, lead, first):
        self.rows, self.first, self.count = rows, first, int(np.prod(lead))
        self.shape, self.dtype = (*lead, rows.shape[1]), rows.dtype
        self.nbytes = self.count * rows.shape[1]

    def tofile(self, file):
        left, first = self.count, self.first
        while left:
            part = self.rows[first : first + left]
            file.write(part.data)
            left, first = left - len(part), 0


def write(shape, kind, path, **changes):
    """As in llama.cpp's own files, a 4-bit model's head has 6 bits, and routers are floats."""
    config = seeded.config_of(shape, tie_word_embeddings=False, **changes)
    architecture, rng, tensors = ARCHITECTURES[config.model_type], np.random.default_rng(0), {}
    for name, (*lead, inputs) in shapes_of(config, architecture).items():
        if not lead:
            tensors[name] = np.full(inputs, -0.1 if name.endswith("ssm_a") else 1, np.float32)
        elif "ffn_gate_inp" in name or "ssm_conv1d" in name:
            tensors[name] = rng.standard_normal((*lead, inputs), np.float32) * inputs**-0.5
        else:
            own = "Q6_K" if (name, kind) == ("output.weight", "Q4_K") else kind
            tensors[name] = own, _Repeated(_rows(own, inputs), lead, rng.integers(_DRAWN_ROWS))
    return gguf_writer.write(path, metadata_of(config, architecture), tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=["qwen3-8b", "qwen3-30b-a3b", "qwen3.5-27b"])
    parser.add_argument("kind", help="a GGUF type, such as BF16 or Q4_K")
    parser.add_argument("file")
    arguments = parser.parse_args()
    write(arguments.shape, arguments.kind, arguments.file)


if __name__ == "__main__":
    main()
