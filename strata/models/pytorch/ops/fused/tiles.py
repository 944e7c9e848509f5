"""The matmul's tile for a card and a shape. No choice here changes a result."""

from functools import cache
from math import ceil
from typing import NamedTuple

from strata.models.pytorch import platform
from strata.models.pytorch.ops.fused.launch import is_hopper_or_later, is_radeon
from strata.models.pytorch.quant.fields import SPAN

_FEW_ROWS, _FEWEST_ROWS = 16, 8  # the least that `tl.dot` takes on any card, and on NVIDIA's
LONG = 640  # rows; more than a short chunk and the windows beside it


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
    """Loaded by the card's copy engine, which would cost a short chunk too much on the host."""


_EXPERT_TILES = {
    _FEW_ROWS: Tile(_FEW_ROWS, 32, 128, 2, 4),
    64: Tile(64, 64, 64, 4, 4, False),
    128: Tile(128, 128, 64, 8, 3, False),
}


def rows_for(target: platform.Target, count: int, is_packed: bool) -> int:
    """The height of a tile. There are few, since each is compiled."""
    if is_packed and target.backend == "cuda":
        return _FEWEST_ROWS if count <= _FEWEST_ROWS else 32 if count <= 64 else 128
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
        return Tile(rows, 32, 32, 4, 2) if target.backend == "cuda" else Tile(rows, 32, 16, 8, 2)
    halves, room = 1 + is_gated, target.shared_bytes
    if outputs is None:
        tile = _EXPERT_TILES[rows]
    elif rows == _FEW_ROWS:
        tile = Tile(rows, 64, 128, 4, 8) if outputs > 2048 else Tile(rows, 16, 512, 2, 5)
        # The programs share out the card's memory, so that all run at once and none is crowded.
        # Smaller ones that start early would gather on the first processors to come free.
        room //= min(ceil(outputs / tile.outputs / target.processors), 3)
    elif rows == 64:
        tile = Tile(rows, 64 if outputs > 4096 else 32, 128, 4, 6, False)
    elif is_long and outputs >= 1024 and target.arch == 90:
        tile = Tile(256 // halves, 128, 64, 8, 4, False, is_hopper_or_later(target))
    else:
        is_wide = outputs > 4096 or (is_long and outputs >= 1024)
        width, warps = (128 // halves, 8) if is_wide else (64, 4)
        tile = Tile(rows, width, 64, warps, 5, False, is_long and is_hopper_or_later(target))
    if target.backend != "cuda":  # their pipelines are shallow, and go through registers
        width = min(tile.outputs, (64 if is_radeon(target) else 128) // halves)
        warps = 8 if rows == 128 else tile.warps
        tile = tile._replace(outputs=width, inputs=min(tile.inputs, 64), warps=warps, stages=2)
    stages = min(tile.stages, 4)
    while tile.inputs > 16 and _shared_bytes(tile, halves) > room:
        is_deep = tile.stages > 3
        shallower = tile._replace(stages=tile.stages - 1)
        tile = shallower if is_deep else tile._replace(inputs=tile.inputs // 2, stages=stages)
    return tile


def _shared_bytes(tile: Tile, halves: int) -> int:
    """Of 16-bit operands, and what the driver keeps for each program."""
    return 2 * tile.stages * (tile.rows + halves * tile.outputs) * tile.inputs + 1024


@cache
def packed_tile_for(
    target: platform.Target,
    rows: int,
    outputs: int | None,
    is_gated: bool,
    itemsize: int,
    is_long: bool,
    *,
    bits: int,
) -> Tile:
    """Each warp unpacks the weights that it multiplies, so more warps unpack sooner."""
    halves = 1 + is_gated
    if itemsize > 2 or target.arch == 75 or target.backend != "cuda":
        has_cores = itemsize == 2 and target.arch != 75
        width, warps = 32 // halves if has_cores else 16, 4 if rows < 64 else 8
        return Tile(rows, width, SPAN, warps, 1 + has_cores)
    lines, room = halves * (outputs or 0), target.shared_bytes
    if rows == _FEWEST_ROWS and 0 < lines <= 32 * target.processors:
        tile = Tile(rows, 32 // halves, 512, 4, 3, False)  # a warp's share is only eight lines
    elif outputs is None and rows > _FEWEST_ROWS:
        tile = Tile(rows, 64, SPAN, 4, 3 if rows < 128 else 2)
    elif rows < 128:
        tile = Tile(rows, 64 // halves, 256, 4, 3)
    elif target.arch != 90:
        tile = Tile(rows, 128 // halves, SPAN, 8, 3)
    elif is_long:
        tile = Tile(2 * rows, 128 // halves, SPAN, 8, 3, True, True)
    else:
        tile = Tile(rows, 64 // halves, SPAN, 4, 3)
    # A weight's scales take at most a bit more.
    stage = tile.inputs * (tile.rows * itemsize + halves * tile.outputs * (min(bits, 8) + 1) // 8)
    unbuffered = rows == _FEWEST_ROWS or not 90 <= int(target.arch) < 120  # as in `mma.sync`
    stages = min(tile.stages, room // stage + unbuffered)
    each = ceil(lines / halves / tile.outputs / target.processors)
    if rows < 128 and 0 < each <= 3 and is_hopper_or_later(target):
        # So deep that a processor has no room for one more, for the reason above.
        stages = max(stages, min(room // each, room * 2 // 3) // stage + unbuffered)
    return tile._replace(stages=stages)
