"""Takes ggml's blocks apart into the terms that `pack` wants, on the device where they lie."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from torch import Tensor

Terms = dict[str, Any]

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def terms_of(kind: str, data: Tensor) -> Terms:
    """`data` has the bytes of a row on its last axis."""
    blocks = data.unflatten(-1, (-1, GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]))
    terms = READERS[kind](blocks)
    return {name: t.flatten(-2) if isinstance(t, Tensor) else t for name, t in terms.items()}


def _fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each `run` of bytes gives the lowest field of all of them, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    runs: Tensor = data.unflatten(-1, (-1, 1, run))
    return (runs >> shifts & (1 << bits) - 1).flatten(-3)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _split(blocks: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return tuple(blocks.split_with_sizes(sizes, -1))


def _centred(scales: Tensor) -> Tensor:
    """Of six bits."""
    return scales.to(torch.int8) - 32


def _q8_0(blocks: Tensor) -> Terms:
    scale, codes = _split(blocks, 2, 32)
    return {"codes": codes ^ 128, "scales": _half(scale), "bits": 8, "zero": 128}


def _q4_0(blocks: Tensor) -> Terms:
    scale, codes = _split(blocks, 2, 16)
    return {"codes": _fields(codes, 4, 16), "scales": _half(scale), "bits": 4, "zero": 8}


def _q5_0(blocks: Tensor) -> Terms:
    scale, high, low = _split(blocks, 2, 4, 16)
    codes = _fields(low, 4, 16) | _fields(high, 1) << 4
    return {"codes": codes, "scales": _half(scale), "bits": 5, "zero": 16}


def _with_min(blocks: Tensor, bits: int) -> Terms:
    """Q4_1 and Q5_1, which files of Q4_0 and of K-quants use for a few tensors."""
    scale, least, high, low = _split(blocks, 2, 2, 4 * (bits - 4), 16)
    codes = _fields(low, 4, 16) | _fields(high, 1) << 4 if bits == 5 else _fields(low, 4, 16)
    ones = torch.ones_like(scale[..., :1])
    terms = {"codes": codes, "scales": ones, "mins": ones, "bits": bits, "small_scales": True}
    return terms | {"block_scales": _half(scale), "block_mins": -_half(least)}


def _q2_k(blocks: Tensor) -> Terms:
    scales, codes, scale, least = _split(blocks, 16, 64, 2, 2)
    terms = {"codes": _fields(codes, 2, 32), "scales": scales & 15, "mins": scales >> 4, "bits": 2}
    return terms | {"block_scales": _half(scale), "block_mins": _half(least), "small_scales": True}


def _q3_k(blocks: Tensor) -> Terms:
    high, low, low_scales, high_scales, scale = _split(blocks, 32, 64, 8, 4, 2)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    scales = _centred(_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4)
    return {"codes": codes, "scales": scales, "block_scales": _half(scale), "bits": 3, "zero": 4}


def _q4_k(blocks: Tensor, bits: int = 4) -> Terms:
    """And Q5_K. Four scales have a byte each, whose top bits complete the other four."""
    scale, least, scales, mins, rest, high, low = _split(
        blocks, 2, 2, 4, 4, 4, 32 * (bits - 4), 128
    )
    codes = _fields(low, 4, 32)
    return {
        "codes": codes | _fields(high, 1, 32) << 4 if bits == 5 else codes,
        "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1),
        "mins": torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], -1),
        "block_scales": _half(scale),
        "block_mins": _half(least),
        "bits": bits,
    }


def _q6_k(blocks: Tensor) -> Terms:
    low, high, scales, scale = _split(blocks, 128, 64, 16, 2)
    terms = {"codes": _fields(low, 4, 64) | _fields(high, 2, 32) << 4, "bits": 6, "zero": 32}
    return terms | {"scales": scales.view(torch.int8), "block_scales": _half(scale)}


def _iq3_xxs(blocks: Tensor) -> Terms:
    """A word has four times seven signs, and a scale. Each eighth sign makes their number even."""
    scale, codes, words = _split(blocks, 2, 64, 32)
    bits = _fields(words, 1).unflatten(-1, (-1, 32))
    seven = bits[..., :28].unflatten(-1, (4, 7))
    signs = torch.cat([seven, seven.sum(-1, keepdim=True, dtype=torch.uint8) & 1], -1).flatten(-3)
    scales = words[..., 3::4] >> 4
    return _grid(quants.IQ3_XXS, codes, signs, scales, _half(scale).float() / 4) | {"bits": 8}


def _iq3_s(blocks: Tensor) -> Terms:
    scale, low, high, signs, scales = _split(blocks, 2, 64, 8, 32, 4)
    codes = low.short() | _fields(high, 1).short() << 8
    terms = _grid(quants.IQ3_S, codes, _fields(signs, 1), _fields(scales, 4), _half(scale))
    return terms | {"bits": 9}


def _grid(kind: Any, codes: Tensor, signs: Tensor, scales: Tensor, scale: Tensor) -> Terms:
    kind.init_grid()
    terms = {"codes": codes, "signs": signs, "scales": 2 * scales + 1, "block_scales": scale}
    return terms | {"values": "grid", "table": kind.grid.flatten().tolist()}


def _iq4_nl(blocks: Tensor) -> Terms:
    return _q4_0(blocks) | {"zero": 0, "values": "table", "table": quants.IQ4_NL.kvalues}


def _iq4_xs(blocks: Tensor) -> Terms:
    scale, high_scales, low_scales, codes = _split(blocks, 2, 2, 4, 128)
    scales = _centred(_fields(low_scales, 4) | _fields(high_scales, 2) << 4)
    terms = {"codes": _fields(codes, 4, 16), "scales": scales, "block_scales": _half(scale)}
    return terms | {"bits": 4, "values": "table", "table": quants.IQ4_NL.kvalues}


def _mxfp4(blocks: Tensor) -> Terms:
    exponent, codes = _split(blocks, 1, 16)
    scales = exponent.contiguous().view(torch.float8_e8m0fnu)
    return {"codes": _fields(codes, 4, 16), "scales": scales, "bits": 4, "values": "e2m1"}


READERS: dict[str, Callable[[Tensor], Terms]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": partial(_with_min, bits=4),
    "Q5_0": _q5_0,
    "Q5_1": partial(_with_min, bits=5),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": partial(_q4_k, bits=5),
    "Q6_K": _q6_k,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
