"""GGUF files that need only the `gguf` package: random blocks at a small model's shape."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tokenizers.pre_tokenizers import ByteLevel

from strata.models.gguf.header import read_header
from tests.support.seeded import CONTROLS, TEMPLATE

WIDTH, VOCAB = 256, 512
# Where a block keeps its float16 scales.
_SCALES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}
_SCALES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def blocks(kind, shape, seed=0):
    """The bytes of a tensor whose rows have a length of about 1."""
    rng, kind = np.random.default_rng(seed), Kind[kind]
    if kind in (Kind.F32, Kind.F16, Kind.BF16):
        values = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        return gguf.quantize(values, kind).view(np.uint8)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    data = rng.integers(0, 256, (np.prod(shape) // count, size), np.uint8)
    places = _SCALES.get(kind.name, (0,))

    def scale(factors):
        for place, factor in zip(places, factors.T, strict=True):
            data[:, place : place + 2] = factor.astype(np.float16)[:, None].view(np.uint8)

    # Of either sign, so that the weights have no common part that drowns the rest.
    factors = rng.uniform(0.5, 1.5, (len(data), len(places))) * rng.choice([-1, 1], (len(data), 1))
    scale(factors)
    if kind == Kind.MXFP4:
        data[:, 0] = rng.integers(119, 123, len(data))
    else:
        scale(factors * shape[-1] ** -0.5 / gguf.dequantize(data[:64], kind).std())
    return data.reshape(*shape[:-1], -1)


def write(path, metadata, tensors):
    """`tensors` maps names to float32 arrays, or to pairs of a type's name and bytes."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=Kind[tensor[0]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def vocabulary(size=VOCAB):
    tokens = [*CONTROLS, *sorted(ByteLevel.alphabet()), "Ġw"]
    tokens += [f"Ġw{number}" for number in range(len(tokens), size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["Ġ w"],
        "tokenizer.ggml.token_type": [3 if token in CONTROLS else 1 for token in tokens],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def qwen3(kinds, *, experts=0, layers=2):
    """The arguments of `write`. The matrices take the types in turn."""
    architecture = "qwen3moe" if experts else "qwen3"
    keys = {
        "block_count": layers,
        "context_length": 2048,
        "embedding_length": WIDTH,
        "expert_feed_forward_length" if experts else "feed_forward_length": WIDTH,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-6,
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }
    shapes = {"token_embd": (VOCAB, WIDTH), "output": (VOCAB, WIDTH)}
    norms, rng, tensors = {"output_norm": WIDTH}, np.random.default_rng(0), {}
    for stem in (f"blk.{number}." for number in range(layers)):
        widths = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "output": WIDTH}
        shapes |= {f"{stem}attn_{name}": (width, WIDTH) for name, width in widths.items()}
        for name in "gate", "up", "down":
            lead, suffix = ((experts,), "_exps") if experts else ((), "")
            shapes[f"{stem}ffn_{name}{suffix}"] = (*lead, WIDTH, WIDTH)
        norms |= {f"{stem}{name}_norm": WIDTH for name in ("attn", "ffn")}
        norms |= {f"{stem}attn_{name}_norm": WIDTH // 4 for name in "qk"}
        if experts:
            tensors[f"{stem}ffn_gate_inp.weight"] = "F32", blocks("F32", (experts, WIDTH))
    for name, size in norms.items():
        tensors[f"{name}.weight"] = rng.uniform(0.8, 1.2, size).astype(np.float32)
    for number, (name, shape) in enumerate(shapes.items()):
        kind = kinds[number % len(kinds)]
        tensors[f"{name}.weight"] = kind, blocks(kind, shape, number)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture, **metadata, **vocabulary()}, tensors


def dequantised(tensors):
    """By `gguf`."""
    return {
        name: gguf.dequantize(each[1], Kind[each[0]]) if isinstance(each, tuple) else each
        for name, each in tensors.items()
    }


def contents(path):
    """The arguments of `write` that make this file again."""
    header, tensors = read_header(path), {}
    for name, each in header.tensors.items():
        data = np.fromfile(each.file, np.uint8, each.nbytes, offset=each.offset)
        tensors[name] = each.kind, data.reshape(*each.shape[:-1], -1)
    return dict(header.metadata), tensors
