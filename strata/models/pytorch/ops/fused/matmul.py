"""One matmul for linear layers, experts and heads.

Each output is summed over its inputs in order, in float32, by one program. So its bits do not
depend on the tile, and the tile is free to suit the number of rows.
"""

# mypy: allow-untyped-decorators

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.models.pytorch import platform
from strata.models.pytorch.experts import ACTIVATIONS
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.ops.fused.launch import cdiv, chaining, take_turn
from strata.models.pytorch.ops.fused.tiles import (
    LONG,
    Tile,
    packed_tile_for,
    rows_for,
    tile_for,
)
from strata.models.pytorch.ops.fused.unpack import planes_and_form, unpack
from strata.models.pytorch.quant.layouts import Packed, Weight, parts_of

_PREFETCH_BYTES = 5 * 2**20  # about what memory delivers while the brief kernels before it run
_ROW_TILES_TOGETHER = tl.constexpr(8)  # they share each tile of weights while it is in the cache


class Choices(NamedTuple):
    """Which matrix multiplies which row. Each choice gives a row of products."""

    chosen: Tensor
    sharing: int
    """So many choices in a row take the same row of inputs."""
    members: Tensor | None
    """`[tiles, rows]`: choices of one matrix, then -1. Without it each choice has its own tile."""


def project(rows: Tensor, linear: Linear, gate: str | None = None, scores: bool = False) -> Tensor:
    dtype = torch.float32 if scores else rows.dtype
    return multiply(rows, linear.weight, linear.bias, gate=gate, dtype=dtype, scores=scores)


def project_heads(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.unflatten(multiply(rows.flatten(0, 1), matrices, None), 0, rows.shape[:2])


def multiply(
    rows: Tensor,
    weights: Weight,
    biases: Tensor | None,
    *,
    gate: str | None = None,
    choices: Choices | None = None,
    dtype: torch.dtype | None = None,
    scores: bool = False,
) -> Tensor:
    """`weights` are one matrix or several. With no `choices`, the rows take them in turn."""
    parts, lines = parts_of(weights), weights.shape[-2]
    if gate and len(parts) > 1:  # the halves differ in format
        both = multiply(rows, weights, biases, choices=choices, dtype=torch.float32)
        gates, ups = both.chunk(2, 1)
        return (ACTIVATIONS[gate](gates) * ups).to(dtype or rows.dtype)
    count = choices.chosen.numel() if choices else rows.shape[0]
    products = rows.new_empty(count, lines // 2 if gate else lines, dtype=dtype)
    if len(parts) == 1:
        _launch(rows, parts[0], biases, products, gate, choices, scores)
        return products
    first = 0
    for part in parts:
        own = slice(first, first := first + part.shape[-2])
        bias = None if biases is None else biases[..., own].contiguous()
        _launch(rows, part, bias, products[:, own], gate, choices, scores)
    return products


def _launch(
    rows: Tensor,
    weights: Tensor | Packed,
    biases: Tensor | None,
    products: Tensor,
    gate: str | None,
    choices: Choices | None,
    scores: bool,
) -> None:
    *several, _, inputs = weights.shape
    outputs, target, size = products.shape[1], platform.target(rows.device), weights.nbytes
    heads = several[0] if several and not choices else 1
    count, planes, form = rows.shape[0] // heads, None, None
    choose: Callable[..., Tile] = tile_for
    if isinstance(weights, Packed):
        rows, choices = _in_stored_order(rows, weights.columns, choices)
        planes, form = planes_and_form(weights, rows)
        choose, weights = partial(packed_tile_for, bits=weights.layout.bits), weights.low
    if choices is None:
        height = rows_for(target, count, bool(form))
        tile = choose(target, height, heads * outputs, bool(gate), rows.itemsize, count > LONG)
        row_tiles = cdiv(count, tile.rows)
    else:
        alone = choices.chosen.numel(), rows_for(target, 1, bool(form))
        row_tiles, height = alone if choices.members is None else choices.members.shape
        tile = choose(target, height, None, bool(gate), rows.itemsize, False)
    rows, output_tiles = rows.contiguous(), cdiv(outputs, tile.outputs)
    is_aligned = weights.is_contiguous() and not inputs % 16 and not weights.data_ptr() % 16
    described = tile.described and is_aligned and not several and not rows.data_ptr() % 16
    prefetched = 0
    if is_aligned and not choices and row_tiles == 1:
        prefetched = min(inputs, _PREFETCH_BYTES * inputs // size) // 64 * 64
    _multiply[row_tiles * output_tiles, heads](
        _described(rows, tile.rows, tile.inputs) if described else rows,
        _described(weights, tile.outputs, tile.inputs) if described and not form else weights,
        *(biases, products, *(choices or (None, 1, None)), count, row_tiles, outputs, inputs),
        *(weights.stride(0) if several else 0, *weights.stride()[-2:], prefetched),
        *(products.stride(0), planes),
        form=form,
        regrouped=form is not None
        and _is_regrouped(target, tile, tile.outputs << bool(gate), rows.itemsize),
        gate=gate,
        scores=scores,
        row_block=tile.rows,
        output_block=tile.outputs,
        input_block=tile.inputs,
        is_ragged=bool(inputs % tile.inputs),
        weights_first=tile.weights_first,
        described=described,
        threads=32 * tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **chaining(rows) | dot_options(target),
    )


def _in_stored_order(
    rows: Tensor, columns: Tensor | None, choices: Choices | None
) -> tuple[Tensor, Choices | None]:
    """The inputs of a matrix whose columns were sorted by act-order's groups."""
    if columns is None:
        return rows, choices
    if choices is None:
        return rows.index_select(1, columns), None
    each = rows[:, None].expand(-1, choices.sharing, -1).flatten(0, 1)
    places = columns.index_select(0, choices.chosen.flatten()).long()
    return each.gather(1, places), choices._replace(sharing=1)


def _is_regrouped(target: platform.Target, tile: Tile, lines: int, itemsize: int) -> bool:
    """Whether Triton multiplies with `mma.sync`, which needs `_regrouped` beside `unpack`."""
    if target.backend != "cuda" or itemsize > 2 or target.arch == 75:
        return False
    left, right = (lines, tile.rows) if tile.weights_first else (tile.rows, lines)
    return not (90 <= int(target.arch) < 120 and left >= 64 and right >= 16 and tile.warps >= 4)


def dot_options(target: platform.Target) -> dict[str, Any]:
    """Keeps the compiler from choices that round differently from one tile to another."""
    one_instruction = {"matrix_instr_nonkdim": 16} if target.backend == "hip" else {}
    return {"enable_fp_fusion": False} | one_instruction


def _described(matrix: Tensor, *block: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # which Intel's Triton lacks

    return TensorDescriptor.from_tensor(matrix, list(block))


@triton.jit(do_not_specialize=["sharing", "count", "row_tiles", "prefetched"])
def _multiply(  # noqa: C901 (its branches are decided at compile time)
    rows: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    products: tl.tensor,
    chosen: tl.tensor,
    sharing: tl.tensor,
    members: tl.tensor,
    count: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    matrix_step: tl.tensor,
    output_step: tl.tensor,
    input_step: tl.tensor,
    prefetched: tl.tensor,
    product_step: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    regrouped: tl.constexpr,
    gate: tl.constexpr,
    scores: tl.constexpr,
    row_block: tl.constexpr,
    output_block: tl.constexpr,
    input_block: tl.constexpr,
    is_ragged: tl.constexpr,
    weights_first: tl.constexpr,
    described: tl.constexpr,
    threads: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    output_tiles = tl.cdiv(outputs, output_block)
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // output_tiles,
        tl.program_id(0) % output_tiles,
        row_tiles,
        output_tiles,
        _ROW_TILES_TOGETHER,
    )
    first_line, halves = output_tile * output_block, (1 if gate is None else 2)
    if chained & (chosen is None) & (not described):
        if form is None:
            wanted = prefetched * inputs // inputs // 8 * 8
            head = weights + tl.program_id(1).to(tl.int64) * matrix_step
            _prefetch(head, first_line, outputs, inputs, wanted, halves, output_block, threads)
        else:
            for plane in tl.static_range(2):
                if form.are_aligned[plane]:
                    at, length = planes[plane], form.lengths[plane]
                    wanted = prefetched * length // inputs // 8 * 8
                    _prefetch(
                        at, first_line, outputs, length, wanted, halves, output_block, threads
                    )
    take_turn(chained)

    places = row_tile * row_block + tl.arange(0, row_block)
    if chosen is None:
        matrix, real = tl.program_id(1), places < count
        targets = places * tl.num_programs(1) + matrix
    elif members is None:
        matrix, real = tl.load(chosen + row_tile), places == row_tile * row_block
        targets = tl.full((row_block,), 0, tl.int32) + row_tile
    else:
        leader, targets = tl.load(members + row_tile * row_block), tl.load(members + places)
        if leader < 0:
            return
        matrix, real = tl.load(chosen + leader), targets >= 0

    lines, columns = first_line + tl.arange(0, output_block), tl.arange(0, input_block)[None, :]
    if not described:
        rows += (targets // sharing).to(tl.int64)[:, None] * inputs + columns
        weights += matrix.to(tl.int64) * matrix_step + columns * input_step
        weights += tl.minimum(lines, outputs - 1).to(tl.int64)[:, None] * output_step
    # A packed tile has both halves, eight lines of each in turn, so that one thread gets a pair.
    is_woven: tl.constexpr = False if form is None else gate is not None
    stored = tl.arange(0, output_block * (1 + is_woven))
    if is_woven:
        own = tl.minimum(first_line + stored // 16 * 8 + stored % 8, outputs - 1)
        stored = own + (2 * matrix.to(tl.int64) + stored // 8 % 2) * outputs
    else:
        stored = tl.minimum(lines, outputs - 1) + matrix.to(tl.int64) * outputs
    if weights_first:
        sums = tl.zeros((stored.shape[0], row_block), tl.float32)
    else:
        sums = tl.zeros((row_block, stored.shape[0]), tl.float32)
    ups = sums
    for start in range(0, inputs, input_block):
        if described:
            part = rows.load([row_tile * row_block, start])
        else:
            inside = columns < (inputs - start if is_ragged else input_block)
            part = tl.load(rows + start, real[:, None] & inside, 0.0)
        if form is not None:
            tile = unpack(planes, stored, start, form, input_block, part.dtype)
        elif described:
            tile = weights.load([first_line, start])
        else:
            tile = tl.load(weights + start * input_step, inside, 0.0)
        if regrouped:
            part, tile = _regrouped(part), _regrouped(tile)
        sums = _accumulate(sums, part, tile, weights_first)
        if form is not None:
            sums = _awaited(sums) if form.in_pairs & (not regrouped) else sums
        elif gate is not None:
            if described:
                tile = weights.load([outputs + first_line, start])
            else:
                tile = tl.load(weights + outputs * output_step + start * input_step, inside, 0.0)
            ups = _accumulate(ups, part, tile, weights_first)

    if weights_first:
        sums, ups = tl.trans(sums), tl.trans(ups)
    if form is not None:
        sums *= 2.0**form.shrunk
    if is_woven:
        pairs = sums.reshape(row_block, output_block // 8, 2, 8).permute(0, 1, 3, 2)
        sums, ups = pairs.reshape(row_block, output_block, 2).split()
    lines = lines[None, :]
    if biases is not None:
        biases += matrix * outputs * halves + lines
        # Triton would move a plain addition to the start of a sum of one block.
        sums = tl.fma(sums, 1.0, tl.load(biases, lines < outputs, 0.0).to(tl.float32))
        if gate is not None:
            ups = tl.fma(ups, 1.0, tl.load(biases + outputs, lines < outputs, 0.0).to(tl.float32))
    if gate is not None:
        # GELU's (1 + tanh y) / 2 is the sigmoid of 2y.
        odds = 1.5957691216057308 * sums * (1 + 0.044715 * sums * sums) if gate == "gelu" else sums
        sums = sums * tl.sigmoid(odds) * ups
    if scores:
        sums = tl.sigmoid(sums)
    products += targets.to(tl.int64)[:, None] * product_step + lines
    tl.store(products, sums, real[:, None] & (lines < outputs))


@triton.jit
def _accumulate(
    sums: tl.tensor, part: tl.tensor, tile: tl.tensor, weights_first: tl.constexpr
) -> tl.tensor:
    if weights_first:
        sums = tl.dot(tile, tl.trans(part), sums, "ieee")
    else:
        sums = tl.dot(part, tl.trans(tile), sums, "ieee")
    return sums


@triton.jit
def _awaited(sums: tl.tensor) -> tl.tensor:
    """A use of the sums, for which Triton must wait.

    Else it leaves a `wgmma` running, and unpacks the next tile into the registers that that reads.
    """
    code: tl.constexpr = "mov.f32 $0, $1;"
    return tl.inline_asm_elementwise(code, "=f,f", [sums], tl.float32, is_pure=True, pack=1)


@triton.jit
def _regrouped(tile: tl.tensor) -> tl.tensor:
    """Beside a `tl.join`, Triton gives each `mma.sync` every other pair of 32 inputs.

    This undoes that, so that it sums 16 neighbours as `wgmma` does, and rounds as `wgmma` does.
    """
    height: tl.constexpr = tile.shape[0]
    width: tl.constexpr = tile.shape[1]
    return tile.reshape(height, width // 32, 2, 8, 2).permute(0, 1, 3, 2, 4).reshape(height, width)


@triton.jit
def _prefetch(
    weights: tl.tensor,
    first_line: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    count: tl.tensor,
    halves: tl.tensor,
    output_block: tl.constexpr,
    threads: tl.constexpr,
) -> None:
    """The first `count` weights of each line go to the L2 cache, while the rows are not ready."""
    numbers = tl.arange(0, threads)
    lines, half = first_line + numbers % output_block, numbers // output_block
    wanted = (lines < outputs) & (half < halves)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [
            (weights + (lines + half * outputs).to(tl.int64) * inputs).to(tl.int64),
            tl.where(wanted, count * (weights.dtype.element_ty.primitive_bitwidth // 8), 0),
        ],
        tl.int32,
        is_pure=False,
        pack=1,
    )
