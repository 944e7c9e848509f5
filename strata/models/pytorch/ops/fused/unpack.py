"""Unpacks a tile of a packed matrix inside a kernel. `quant/layouts.py` is its plain twin.

Every step is by element, so a weight has the same bits in any tile. Decoding is bound by these
instructions, so they are few: two neighbours share a register, and nothing passes between threads.

Triton unpacks straight into the tensor cores' registers only if all that leads there is a load, a
constant or a view. So fields are parted by `tl.join`, never by `tl.arange` or a scalar of the run.
"""

# mypy: allow-untyped-decorators

from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.models.pytorch import platform
from strata.models.pytorch.quant.fields import SPAN
from strata.models.pytorch.quant.layouts import Layout, Packed

_PLANES = itemgetter(*Packed.PLANES, "table")
_SPAN = tl.constexpr(SPAN)
_BOTH = tl.constexpr(0x10001)  # times a constant, for each half of a word
_SHRUNK = 48  # so that no scale overflows, and no product underflows
_WHOLE = tl.constexpr(0x4B000000)  # 2**23 as a float32, whose last place is 1


@dataclass(frozen=True)
class Form:
    """A `Layout` at one length of row, as a kernel's constant."""

    values: str
    bits: int
    low_bits: int
    group: int
    scales: str
    scale_bits: int
    zero: int | None
    block: int
    has_mins: bool
    table: tuple[int, ...]
    """16 entries, raised by 128, in four words."""
    spans: int
    blocks: int
    lengths: tuple[int, ...]
    """The words in a row of each plane."""
    are_aligned: tuple[bool, ...]
    """Whether each plane is there, with rows that can be prefetched."""
    is_float: bool
    is_nibble: bool
    is_twofold: bool
    """Whether each group has a min or a zero beside its scale."""
    in_pairs: bool
    """By NVIDIA's instructions for two 16-bit floats. Otherwise it is computed in float32."""
    shrunk: int
    """If not 0, a pair takes one instruction and not two, and is smaller by this power of two."""


def planes_and_form(matrix: Packed, rows: Tensor) -> tuple[tuple[Tensor | None, ...], Form]:
    """The arguments of `unpack`, for a product with `rows`."""
    planes = _PLANES(matrix._parameters)  # as attributes of a module they are slow to reach
    lengths = tuple([0 if plane is None else plane.shape[-1] for plane in planes[:-1]])
    is_nvidia = platform.target(rows.device).backend == "cuda"
    return planes, _form(matrix.layout, matrix.shape[-1], lengths, rows.dtype, is_nvidia)


@cache
def _form(
    layout: Layout, inputs: int, lengths: tuple[int, ...], dtype: torch.dtype, is_nvidia: bool
) -> Form:
    in_pairs = is_nvidia and dtype.itemsize == 2 and not triton.knobs.runtime.interpret
    # One instruction needs a rounded offset. That is exact, or far below the codes' own error.
    is_exact = layout.zero is not None and layout.zero.bit_count() <= 1 and not layout.has_mins
    is_direct = in_pairs and dtype == torch.bfloat16 and (is_exact or layout.bits <= 4)
    given: dict[str, Any] = layout._asdict() | {"table": ()}
    if layout.values == "table":
        raised = torch.tensor(layout.table).add(128).to(torch.uint8)
        given |= {"table": tuple(raised.view(torch.int32).tolist()), "zero": 128}
    return Form(
        **given,
        low_bits=layout.low_bits,
        scale_bits=layout.scale_bits,
        spans=triton.cdiv(inputs, SPAN),
        blocks=layout.block and triton.cdiv(inputs, layout.block),
        lengths=lengths,
        are_aligned=tuple(length > 0 and length % 4 == 0 for length in lengths),
        is_float=layout.values in ("e2m1", "e4m3"),
        is_nibble=layout.values == "integer" and layout.bits == 4,
        is_twofold=layout.has_mins or layout.zero is None,
        in_pairs=in_pairs,
        shrunk=_SHRUNK if is_direct else 0,
    )


@triton.jit
def unpack(
    planes: tl.tuple,
    lines: tl.tensor,
    start: tl.tensor,
    form: tl.constexpr,
    width: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """`[lines, width]` from input `start`, a multiple of `width`. Past a row's end it is finite.

    `lines` count through all experts, and `width` is a multiple of `SPAN`.
    """
    # In pairs, a code is read as so small a float that its scale has to make up for it.
    least: tl.constexpr = (126 if form.bits == 4 else 120) if form.is_float else 133  # in bfloat16
    partly: tl.constexpr = dtype.fp_mantissa_width - 1 if form.in_pairs & (not form.is_float) else 0
    gain: tl.constexpr = 2.0 ** (least - form.shrunk if form.shrunk else partly)
    scale, zero, offset = _terms(planes[3], planes[4], lines, start, form, width, gain)
    if form.values == "grid":
        pairs = _grid_pairs(planes[0], planes[1], planes[5], lines, start, form, width)
        pairs |= _pairs(planes[2], lines, start, form, 1, width) << 15
    else:
        pairs = _pairs(planes[0], lines, start, form, form.low_bits, width)
        if form.bits > form.low_bits:
            high = _pairs(planes[1], lines, start, form, form.bits - form.low_bits, width)
            pairs |= high << form.low_bits
    if form.shrunk:
        if form.zero != 0:  # in two factors, since Triton flushes a subnormal constant
            offset = scale * 2.0**-64 * (zero * -(2.0 ** (64 - least)))
        scale = _spread(scale.to(dtype), width // 16)
        if form.is_nibble:  # every other step lies four bits up
            ones = tl.full((lines.shape[0], width // 32), 1, dtype)
            scale *= tl.join(ones, ones * 0.0625).reshape(scale.shape)
        values = _as_floats(pairs, form, dtype)
        weights = _fma(values, _spread(scale, width), _spread(offset.to(dtype), width))
    elif form.in_pairs:
        if form.has_mins:  # about the middle code, the rounding of a scale counts least
            zero += 1 << form.bits - 1
            offset = tl.fma(scale, zero * (1 / gain), offset)
        values = _paired_values(pairs, (zero * (-1 / gain)).to(dtype), form)
        weights = _fma(values, _spread(scale.to(dtype), width), _spread(offset.to(dtype), width))
    else:
        values = _values(_halves(pairs), zero, form)
        weights = tl.fma(values, _spread(scale, width), _spread(offset, width)).to(dtype)
    return weights


@triton.jit
def _values(codes: tl.tensor, zero: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """`value(code) - zero`, in float32."""
    if form.is_float:
        values = _tiny_float(codes, form.bits)
    elif form.values == "grid":
        values = tl.where(codes & 0x8000 == 0, codes, -(codes & 255)).to(tl.float32)
    else:
        if form.values == "table":
            first = tl.where(codes & 4 == 0, form.table[0], form.table[1])
            second = tl.where(codes & 4 == 0, form.table[2], form.table[3])
            codes = tl.where(codes & 8 == 0, first, second) >> (codes & 3) * 8 & 255
        raised = (codes | _WHOLE).to(tl.float32, bitcast=True)
        values = raised - _spread(zero + 2.0**23, codes.shape[1])
    return values


@triton.jit
def _paired_values(pairs: tl.tensor, shift: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """The same, exactly, but for the gain."""
    dtype: tl.constexpr = shift.dtype
    height: tl.constexpr = pairs.shape[0]
    width: tl.constexpr = 2 * pairs.shape[1]
    factor = tl.full((height, width), 2.0**dtype.exponent_bias, dtype)
    if form.is_float:
        bias: tl.constexpr = 1 if form.bits == 4 else 7
        factor = tl.full((height, width), 2.0 ** (dtype.exponent_bias - bias), dtype)
    elif form.is_nibble:  # every other step lies four bits up
        even = tl.full((height, width // 32, 16), 2.0**dtype.exponent_bias, dtype)
        odd = tl.full((height, width // 32, 16), 2.0 ** (dtype.exponent_bias - 4), dtype)
        factor = tl.join(even, odd).permute(0, 1, 3, 2).reshape(height, width)
    return _fma(_as_floats(pairs, form, dtype), factor, _spread(shift, width))


@triton.jit
def _as_floats(pairs: tl.tensor, form: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A code's bits are read as one of the least 16-bit floats."""
    if form.is_float:
        sign: tl.constexpr = 1 << form.bits - 1
        sizes = (pairs & (sign - 1) * _BOTH) << dtype.fp_mantissa_width + 1 - form.bits // 2
        pairs = sizes | (pairs & sign * _BOTH) << 16 - form.bits
    return _halves(pairs).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    kind: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
    code: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)


@triton.jit
def _looked_up(words: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """For each word of 4-bit codes, two words of the table's bytes."""
    entries, sides = words & 0x77777777, words >> 1 & 0x44444444 | 0x32103210
    entries, sides = tl.join(entries, entries >> 16), tl.join(sides, sides >> 16)
    first = _permuted(form.table[0], form.table[1], entries)
    second = _permuted(form.table[2], form.table[3], entries)
    low, high = _permuted(first, second, sides).split()
    return tl.join(_permuted(low, high, 0x5410), _permuted(low, high, 0x7632))


@triton.jit
def _permuted(first: tl.tensor, second: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """The bytes of two words that the four lowest nibbles of `choices` name."""
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    words = [first, second, choices]
    return tl.inline_asm_elementwise(code, "=r,r,r,r", words, tl.int32, is_pure=True, pack=1)


@triton.jit
def _pairs(
    plane: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    form: tl.constexpr,
    bits: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """`[lines, width / 2]`, with a field in each half of a word. See `fields.to_spans`."""
    height: tl.constexpr = lines.shape[0]
    count: tl.constexpr = width // _SPAN
    size: tl.constexpr = max(4 * bits, 8)
    if bits == 1:
        plane = plane.to(tl.pointer_type(tl.uint16))
    # With the spans outermost, threads read shared memory from different banks.
    spans = start // _SPAN + tl.arange(0, count)[:, None, None]
    at = plane + lines[None, :, None] * (form.spans * size)
    at += spans * size + tl.arange(0, size)[None, None, :]
    words = tl.load(at, spans < form.spans, 0) if form.spans * _SPAN % width else tl.load(at)
    if bits == 1:
        words = _bytes_apart(words)
    if form.in_pairs & form.is_nibble:  # which saves two shifts
        words = _parted(words, 8, 2)
        pairs = tl.join(words & 0x0F * _BOTH, words & 0xF0 * _BOTH)
    elif form.in_pairs & (form.values == "table"):
        pairs = _parted(_looked_up(words, form), 8, 2) & 255 * _BOTH
    else:
        pairs = _parted(words, bits, min(16 // bits, 8)) & ((1 << bits) - 1) * _BOTH
    return pairs.reshape(count, height, 4, 2, 8).permute(1, 0, 4, 3, 2).reshape(height, width // 2)


@triton.jit
def _grid_pairs(
    low: tl.tensor,
    high: tl.tensor,
    table: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    form: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    height: tl.constexpr = lines.shape[0]
    words, _ = _words(low, lines, start, 16, form.lengths[0], width, False)
    entries = _parted(words, 8, 4).reshape(height, width // 4) & 255
    if form.bits > 8:
        words, _ = _words(high, lines, start, _SPAN, form.lengths[1], width, False)
        entries |= (_parted(words, 1, 32).reshape(height, width // 4) & 1) << 8
    places = tl.join(2 * entries, 2 * entries + 1).reshape(height, width // 2)
    return _bytes_apart(tl.load(table.to(tl.pointer_type(tl.uint16)) + places))


@triton.jit
def _terms(
    groups: tl.tensor,
    blocks: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    form: tl.constexpr,
    width: tl.constexpr,
    gain: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each group's scale times `gain`, its zero, and what is added. See `fields.to_groups`."""
    each: tl.constexpr = min(32 // form.scale_bits, max(_SPAN // form.group, 1))
    covered: tl.constexpr = form.group * each
    length: tl.constexpr = (form.spans * _SPAN - 1) // covered + 1
    words, others = _words(groups, lines, start, covered, length, width, form.is_twofold)
    count: tl.constexpr = words.shape[1] * each
    scale = _scales(_parted(words, 32 // each, each).reshape(lines.shape[0], count), form)
    others = _parted(others, 32 // each, each).reshape(lines.shape[0], count)
    others = (others & (1 << min(form.scale_bits, 8)) - 1).to(tl.uint8).to(tl.float32)
    zero = others if form.zero is None else tl.full(scale.shape, form.zero, tl.float32)
    offset = tl.zeros_like(scale)
    if form.block:
        ups, downs = _words(blocks, lines, start, form.block, form.blocks, width, form.has_mins)
        scale *= _spread(ups.to(tl.float32, bitcast=True) * gain, count)
        if form.has_mins:
            downs = downs.to(tl.float32, bitcast=True) * -(2.0**-form.shrunk)
            offset = others * _spread(downs, count)
    else:
        scale *= gain
    return scale, zero, offset


@triton.jit
def _scales(fields: tl.tensor, form: tl.constexpr) -> tl.tensor:
    if form.scales == "float32":
        scales = fields.to(tl.float32, bitcast=True)
    elif form.scales == "float16":
        scales = fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif form.scales == "bfloat16":
        scales = (fields << 16).to(tl.float32, bitcast=True)
    elif form.scales == "e8m0":  # whose least is subnormal
        scales = tl.maximum((fields & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif form.scales == "e4m3":
        scales = _tiny_float(fields, 8)
    elif form.scales == "int8":
        scales = fields.to(tl.int8).to(tl.float32)
    else:
        scales = (fields & (1 << form.scale_bits) - 1).to(tl.uint8).to(tl.float32)
    return scales


@triton.jit
def _words(
    plane: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    covered: tl.constexpr,
    length: tl.constexpr,
    width: tl.constexpr,
    is_twofold: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The words for a tile, of the `length` in a row that each serve `covered` inputs.

    In a twofold plane another word follows each.
    """
    count: tl.constexpr = max(width // covered, 1)
    times: tl.constexpr = 2 if is_twofold else 1
    numbers = start // (covered * count) * (count * times) + tl.arange(0, count * times)[None, :]
    at = plane + lines[:, None] * (length * times) + numbers
    is_ragged: tl.constexpr = length // count * count < length
    words = tl.load(at, numbers < length * times, 0) if is_ragged else tl.load(at)
    others = words
    if is_twofold:
        words, others = words.reshape(lines.shape[0], count, 2).split()
    return words, others


@triton.jit
def _parted(words: tl.tensor, bits: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """Each word shifted down to each of its first `count` fields, along new last axes."""
    for level in tl.static_range(1, 6):
        if count >> level:
            words = tl.join(words, words >> bits * (count >> level))
    return words


@triton.jit
def _bytes_apart(halves: tl.tensor) -> tl.tensor:
    return halves.to(tl.int32) & 255 | halves.to(tl.int32) >> 8 << 16


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs & 0xFFFF, pairs >> 16 & 0xFFFF).reshape(pairs.shape[0], 2 * pairs.shape[1])


@triton.jit
def _tiny_float(codes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """E2M1 or E4M3: the top of a float16, but for the exponent's bias."""
    sign: tl.constexpr = 1 << bits - 1
    half = ((codes & sign - 1) << 11 - bits // 2 | (codes & sign) << 16 - bits).to(tl.int16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * (2**14 if bits == 4 else 2**8)


@triton.jit
def _spread(numbers: tl.tensor, width: tl.constexpr) -> tl.tensor:
    height: tl.constexpr = numbers.shape[0]
    count: tl.constexpr = numbers.shape[1]
    return numbers[:, :, None].broadcast_to(height, count, width // count).reshape(height, width)
