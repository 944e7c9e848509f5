"""Rows of bit fields in 32-bit words. A row is padded with zeros to whole words."""

import torch
from torch import Tensor
from torch.nn import functional

LANES = 4
"""The threads that share a row of a tensor core's left operand. Each holds pairs of neighbours."""


def to_words(fields: Tensor, bits: int) -> Tensor:
    """In order, from a word's lowest bits. Fields of fewer than 8 bits come one to a byte."""
    if bits < 8:
        fields = _padded(fields, 8 // bits).unflatten(-1, (-1, 8 // bits))
        fields = (fields << _shifts(bits, fields)).sum(-1, dtype=torch.uint8)
    return _padded(_as(fields, torch.uint8), 4).view(torch.int32)


def from_words(words: Tensor, bits: int) -> Tensor:
    """A byte for each field of up to 8 bits, with the padding."""
    data = _as(words, torch.uint8)
    if bits == 8:
        return data
    return (data[..., None] >> _shifts(bits, data) & (1 << bits) - 1).flatten(-2)


def to_lanes(fields: Tensor, bits: int) -> Tensor:
    """Words in which each thread finds the fields that a matrix product wants of it.

    Four words hold a span of `128 / bits` fields. Field `8 * step + 2 * lane + half` lies in word
    `lane`, at bit `16 * half + bits * step`.
    """
    spans = _padded(fields, 128 // bits).unflatten(-1, (-1, 16 // bits, 2 * LANES))
    return to_words(spans.mT.flatten(-3), bits)


def from_lanes(words: Tensor, bits: int) -> Tensor:
    return torch.unflatten(from_words(words, bits), -1, (-1, 2 * LANES, 16 // bits)).mT.flatten(-3)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.reshape(-1).contiguous().view(dtype).view(*tensor.shape[:-1], -1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)


def _padded(fields: Tensor, step: int) -> Tensor:
    missing = -fields.shape[-1] % step
    return functional.pad(fields, (0, missing)) if missing else fields
