"""Operators that treat each token alone."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor, float32

from strata.models.pytorch.norm import Norm
from strata.models.pytorch.ops.fused.launch import cdiv, chaining, next_power_of_2, take_turn

_SUM_BLOCK = 1024


def add_norm(hidden: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    width = hidden.shape[-1]
    rows = hidden.reshape(-1, width)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    total = None if update is None else hidden.new_empty(hidden.shape)
    normalised = hidden.new_empty(hidden.shape)
    block = next_power_of_2(width)
    _add_norm[(len(rows),)](
        *(rows, rows.stride(0), None if update is None else update.contiguous(), *norm),
        *(total, normalised, width, block),
        num_warps=min(max(block // 256, 1), 8),
        **chaining(hidden),
    )
    return hidden if total is None else total, normalised


@triton.jit
def _add_norm(
    hidden: tl.tensor,
    step: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.constexpr,
    total: tl.tensor,
    normalised: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    at = tl.program_id(0) * width + columns
    scales = 1.0 if weight is None else tl.load(weight + columns, inside, 0.0)
    take_turn(chained)
    row = tl.load(hidden + tl.program_id(0) * step + columns, inside, 0.0)
    if update is not None:
        row += tl.load(update + at, inside, 0.0)
        tl.store(total + at, row, inside)
    wide = row.to(tl.float32)
    tl.store(normalised + at, wide * inverse_rms(wide, width, epsilon) * scales, inside)


@triton.jit
def inverse_rms(row: tl.tensor, width: tl.constexpr, epsilon: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(row * row) / width + epsilon)


def gate_norm(rows: Tensor, gates: Tensor, norm: Norm) -> Tensor:
    tokens, heads, size = rows.shape
    gated, block = rows.new_empty(tokens, heads, size), next_power_of_2(size)
    together = max(512 // block, 1)
    _gate_norm[tokens, cdiv(heads, together)](
        *(rows.contiguous(), gates, gates.stride(0), *norm, gated, heads, size, together, block),
        **chaining(rows),
    )
    return gated


@triton.jit
def _gate_norm(
    rows: tl.tensor,
    gates: tl.tensor,
    gate_step: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.constexpr,
    gated: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    together: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    token, lanes = tl.program_id(0), tl.arange(0, block)[None, :]
    numbers = tl.program_id(1) * together + tl.arange(0, together)[:, None]
    cells, inside = numbers * size + lanes, (numbers < heads) & (lanes < size)
    scales = tl.load(weight + lanes, lanes < size, 0.0)
    take_turn(chained, True)
    row = tl.load(rows + token * heads * size + cells, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * gate_step + cells, inside, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 1) / size + epsilon)[:, None] * scales
    tl.store(gated + token * heads * size + cells, row * gate * tl.sigmoid(gate), inside)


def add_up(rows: Tensor) -> Tensor:
    sums = rows.new_empty(len(rows), 1, dtype=float32)
    _add_up[(len(rows),)](rows.contiguous(), sums, rows.shape[1], _SUM_BLOCK, **chaining(rows))
    return sums


@triton.jit(do_not_specialize_on_alignment=["rows"])
def _add_up(
    rows: tl.tensor, sums: tl.tensor, width: tl.tensor, block: tl.constexpr, chained: tl.constexpr
) -> None:
    take_turn(chained)
    total = tl.zeros((block,), tl.float32)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        total += tl.load(rows + tl.program_id(0) * width + columns, columns < width, 0.0)
    tl.store(sums + tl.program_id(0), tl.sum(total))
