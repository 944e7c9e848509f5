"""Rows of bit fields in 32-bit words, in the order that a kernel unpacks most cheaply."""

import torch
from torch import Tensor
from torch.nn import functional

SPAN = 128
"""Rows are padded with zeros to a multiple of so many inputs, and a tile has whole spans."""


def padded(fields: Tensor, step: int) -> Tensor:
    missing = -fields.shape[-1] % step
    return functional.pad(fields, (0, missing)) if missing else fields


def to_words(fields: Tensor, bits: int) -> Tensor:
    """In order, from a word's lowest bits. Fields of fewer than 8 bits come one to a byte."""
    if bits < 8:
        fields = padded(fields, 8 // bits).unflatten(-1, (-1, 8 // bits))
        fields = (fields << _shifts(bits, fields)).sum(-1, dtype=torch.uint8)
    return _as(padded(_as(fields, torch.uint8), 4), torch.int32)


def from_words(words: Tensor, bits: int) -> Tensor:
    """A byte for each field of up to 8 bits, with the padding."""
    data = _as(words, torch.uint8)
    if bits == 8:
        return data
    return (data[..., None] >> _shifts(bits, data) & (1 << bits) - 1).flatten(-2)


def to_spans(fields: Tensor, bits: int) -> Tensor:
    """One field for each input, so that each thread of a matrix product has whole words.

    Four threads share a row of a tensor core's operand. Input `16 * step + 8 * side + 2 * thread +
    half` of a span goes to that thread and side, whose words hold the steps in order. The two
    halves of a pair lie in the two halves of a word, where one instruction reaches both.
    """
    steps = min(16 // bits, 8)
    spans = _permuted(padded(fields, SPAN), (8 // steps, steps, 2, 4, 2), (3, 2, 0, 4, 1))
    return to_words(spans, bits)


def from_spans(words: Tensor, bits: int) -> Tensor:
    steps = min(16 // bits, 8)
    return _permuted(from_words(words, bits), (4, 2, 8 // steps, 2, steps), (2, 4, 1, 0, 3))


def _permuted(fields: Tensor, shape: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """Within each span. On the CPU a gather is ten times as fast as a copy by such short axes."""
    order = torch.arange(SPAN, device=fields.device).view(shape).permute(axes).flatten()
    spans = fields.reshape(-1, SPAN)
    return spans.gather(1, order.expand_as(spans)).view(fields.shape)


def to_groups(fields: Tensor, bits: int, group: int) -> Tensor:
    """One field for each group of inputs. It is widened if a span's would not fill a word."""
    wide = _widened(bits, group)
    if bits < 8 and wide == bits:
        return to_words(padded(fields, SPAN // group), bits)
    data = padded(_as(fields[..., None], torch.uint8), wide // 8).flatten(-2)
    return to_words(padded(data, max(SPAN // group, 1) * wide // 8), 8)


def from_groups(words: Tensor, bits: int, group: int, dtype: torch.dtype) -> Tensor:
    if (wide := _widened(bits, group)) < 8:
        return from_words(words, bits)
    return _as(words, dtype)[..., :: wide // 8 // dtype.itemsize]


def _widened(bits: int, group: int) -> int:
    return max(bits, 32 * min(group, SPAN) // SPAN)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(dtype).view(*tensor.shape[:-1], -1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)
