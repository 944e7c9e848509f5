"""One matmul for linear layers, experts and heads.

Each output is summed over its inputs in order, in float32, by one program. So its bits do not
depend on the tile, and the tile is free to suit the number of rows.
"""

# mypy: allow-untyped-decorators

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.models.pytorch import platform
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.ops.fused.launch import chaining, is_hopper_or_later, take_turn

_FEW_ROWS = 16  # the least that `tl.dot` takes
_LONG = 640  # rows; more than a short chunk and the windows beside it
_PREFETCH_BYTES = 12 * 2**20  # about what memory delivers while the brief kernels before it run
_ROW_TILES_TOGETHER = tl.constexpr(8)  # they share each tile of weights while it is in the cache


class Tile(NamedTuple):
    rows: int
    outputs: int
    """With a gate, so many of each half."""
    inputs: int
    warps: int
    stages: int
    weights_first: bool = True
    """The left operand of `tl.dot` fills the tensor cores' long side."""
    described: bool = False
    """Loaded by the card's copy engine, through tensor descriptors."""


_EXPERT_TILES = {
    _FEW_ROWS: Tile(_FEW_ROWS, 32, 128, 2, 4),
    64: Tile(64, 64, 64, 4, 4, False),
    128: Tile(128, 128, 64, 8, 3, False),
}


class Choices(NamedTuple):
    """Which matrix multiplies which row. Each choice gives a row of products."""

    chosen: Tensor
    sharing: int
    """So many choices in a row take the same row of inputs."""
    members: Tensor | None
    """`[tiles, rows]`: choices of one matrix, then -1. Without it each choice has its own tile."""


def project(rows: Tensor, linear: Linear, gate: str | None = None, is_wide: bool = False) -> Tensor:
    dtype = torch.float32 if is_wide else rows.dtype
    return multiply(rows, linear.weight, linear.bias, gate=gate, dtype=dtype)


def project_heads(rows: Tensor, matrices: Tensor) -> Tensor:
    return multiply(rows.flatten(0, 1), matrices, None).unflatten(0, rows.shape[:2])


def multiply(
    rows: Tensor,
    weights: Tensor,
    biases: Tensor | None,
    *,
    gate: str | None = None,
    choices: Choices | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`weights` are one matrix or several. With no `choices`, the rows take them in turn."""
    *several, lines, inputs = weights.shape
    outputs, target = lines // 2 if gate else lines, platform.target(rows.device)
    heads = several[0] if several and not choices else 1
    count = len(rows) // heads
    if choices is None:
        tile = tile_for(target, rows_for(count), outputs, bool(gate), rows.itemsize, count > _LONG)
        row_tiles = triton.cdiv(count, tile.rows)
    else:
        members = choices.members
        row_tiles, height = (
            (choices.chosen.numel(), _FEW_ROWS) if members is None else members.shape
        )
        tile = tile_for(target, height, None, bool(gate), rows.itemsize, False)
    products = rows.new_empty(
        choices.chosen.numel() if choices else len(rows), outputs, dtype=dtype
    )
    rows, output_tiles = rows.contiguous(), triton.cdiv(outputs, tile.outputs)
    is_aligned = weights.is_contiguous() and not inputs % 16 and not weights.data_ptr() % 16
    described = tile.described and is_aligned and not several and not rows.data_ptr() % 16
    prefetched = 0
    if is_aligned and not several and row_tiles == 1 and is_hopper_or_later(target):
        prefetched = min(inputs, _PREFETCH_BYTES // (lines * rows.itemsize)) // 64 * 64
    _multiply[row_tiles * output_tiles, heads](
        _described(rows, tile.rows, tile.inputs) if described else rows,
        _described(weights, tile.outputs, tile.inputs) if described else weights,
        *(biases, products, *(choices or (None, 1, None)), count, row_tiles, outputs, inputs),
        *(weights.stride(0) if several else 0, *weights.stride()[-2:], prefetched),
        gate=gate,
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
    return products


def dot_options(target: platform.Target) -> dict[str, Any]:
    """Keeps the compiler from choices that round differently from one tile to another."""
    one_instruction = {"matrix_instr_nonkdim": 16} if target.backend == "hip" else {}
    return {"enable_fp_fusion": False} | one_instruction


def _described(matrix: Tensor, *block: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # which Intel's Triton lacks

    return TensorDescriptor.from_tensor(matrix, list(block))


def rows_for(count: int) -> int:
    """The height of a tile. There are few, since each is compiled."""
    return _FEW_ROWS if count <= _FEW_ROWS else 64 if count <= 128 else 128


@cache
def tile_for(
    target: platform.Target,
    rows: int,
    outputs: int | None,
    is_gated: bool,
    itemsize: int,
    is_long: bool,
) -> Tile:
    """Experts state no `outputs`. `python -m benchmarks.tiles` finds these sizes on an H200."""
    if itemsize > 2 or target.arch == 75:  # no tensor cores, and operands of 4 bytes
        return Tile(rows, 32, 32, 4, 2)
    halves, room = 1 + is_gated, target.shared_bytes
    if outputs is None:
        tile = _EXPERT_TILES[rows]
    elif rows == _FEW_ROWS:
        tile = Tile(rows, 64, 128, 4, 8) if outputs > 2048 else Tile(rows, 16, 512, 2, 5)
        # The programs share out the card's memory, so that all run at once and none is crowded.
        # Smaller ones that start early would gather on the first processors to come free.
        room //= min(triton.cdiv(triton.cdiv(outputs, tile.outputs), target.processors), 3)
    elif rows == 64:
        tile = Tile(rows, 64 if outputs > 4096 else 32, 128, 4, 6, False)
    elif is_long and outputs >= 1024 and target.arch == 90:
        tile = Tile(256 // halves, 128, 64, 8, 4, False, is_hopper_or_later(target))
    else:
        is_wide = outputs > 4096 or (is_long and outputs >= 1024)
        width, warps = (128 // halves, 8) if is_wide else (64, 4)
        tile = Tile(rows, width, 64, warps, 5, False, is_hopper_or_later(target))
    if target.backend != "cuda":  # their pipelines are shallow, and go through registers
        width = min(tile.outputs, 128 // halves)
        tile = tile._replace(outputs=width, inputs=min(tile.inputs, 64), stages=2)
    stages = min(tile.stages, 4)
    while tile.inputs > 16 and _shared_bytes(tile, halves) > room:
        is_deep = tile.stages > 3
        shallower = tile._replace(stages=tile.stages - 1)
        tile = shallower if is_deep else tile._replace(inputs=tile.inputs // 2, stages=stages)
    return tile


def _shared_bytes(tile: Tile, halves: int) -> int:
    """Of 16-bit operands, and what the driver keeps for each program."""
    return 2 * tile.stages * (tile.rows + halves * tile.outputs) * tile.inputs + 1024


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
    gate: tl.constexpr,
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
    first_line = output_tile * output_block
    if chained and not described:
        _prefetch(weights, first_line, outputs, inputs, prefetched, gate, output_block, threads)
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
    if weights_first:
        sums = tl.zeros((output_block, row_block), tl.float32)
    else:
        sums = tl.zeros((row_block, output_block), tl.float32)
    ups = sums
    for start in range(0, inputs, input_block):
        if described:
            part = rows.load([row_tile * row_block, start])
            tile = weights.load([first_line, start])
        else:
            inside = columns < (inputs - start if is_ragged else input_block)
            part = tl.load(rows + start, real[:, None] & inside, 0.0)
            tile = tl.load(weights + start * input_step, inside, 0.0)
        sums = _accumulate(sums, part, tile, weights_first)
        if gate is not None:
            if described:
                tile = weights.load([outputs + first_line, start])
            else:
                tile = tl.load(weights + outputs * output_step + start * input_step, inside, 0.0)
            ups = _accumulate(ups, part, tile, weights_first)

    if weights_first:
        sums, ups = tl.trans(sums), tl.trans(ups)
    lines = lines[None, :]
    if biases is not None:
        biases += matrix * outputs * (1 if gate is None else 2) + lines
        # Triton would move a plain addition to the start of a sum of one block.
        sums = tl.fma(sums, 1.0, tl.load(biases, lines < outputs, 0.0).to(tl.float32))
        if gate is not None:
            ups = tl.fma(ups, 1.0, tl.load(biases + outputs, lines < outputs, 0.0).to(tl.float32))
    if gate is not None:
        # GELU's (1 + tanh y) / 2 is the sigmoid of 2y.
        odds = 1.5957691216057308 * sums * (1 + 0.044715 * sums * sums) if gate == "gelu" else sums
        sums = sums * tl.sigmoid(odds) * ups
    products += targets.to(tl.int64)[:, None] * outputs + lines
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
def _prefetch(
    weights: tl.tensor,
    first_line: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    count: tl.tensor,
    gate: tl.constexpr,
    output_block: tl.constexpr,
    threads: tl.constexpr,
) -> None:
    """The first `count` weights of each line go to the L2 cache, while the rows are not ready."""
    numbers = tl.arange(0, threads)
    lines, half = first_line + numbers % output_block, numbers // output_block
    wanted = (lines < outputs) & (half < (1 if gate is None else 2))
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
