"""Paged attention, with one arithmetic for prefill and decoding.

The keys are cut into *splits* at fixed positions. Each split is summed from nothing, in blocks that
never cross a page, and the splits are folded together in order. A window gives them to many
programs and folds them in a second kernel. A long chunk has programs enough, and each folds its
own. Weights are relative to a whole power of two, so rescaling is exact and either way of folding
is the same sum. Lengths and block tables are read on the device, so one graph serves every length.
"""

# mypy: allow-untyped-decorators

from functools import cache
from itertools import product
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, float32

from strata.models.pytorch import platform
from strata.models.pytorch.batch import Batch, Segment
from strata.models.pytorch.ops.fused.heads import rotate_and_store
from strata.models.pytorch.ops.fused.launch import (
    chaining,
    is_radeon,
    next_power_of_2,
    take_turn,
    tile_starts,
)
from strata.models.pytorch.ops.fused.matmul import dot_options
from strata.models.pytorch.state.attention import Attention, Rotation
from strata.models.pytorch.state.kv import LARGEST_CODE

# The first 64 splits are the shortest. From there on, 32 splits double the length of the text.
_SHORTEST_SPLIT, _DOUBLING = 256, tl.constexpr(32)
_SHORTEST_LATENT_SPLIT = 128  # its one K/V head would leave a window too few programs
_EVEN_WINDOW = 8192  # a sliding window up to this keeps the shortest splits at any position
_WINDOW_PROGRAMS, _CHUNK_PROGRAMS = 512, 256  # enough to fill a card
_MOST_MERGED_BYTES = 256 * 2**20  # of a chunk's splits, if they go through memory
_WINDOW_ROWS, _CHUNK_ROWS = 16, 64  # of a tile of queries; 16 is the least that `tl.dot` takes
_KEY_BLOCK_BYTES = 16 * 1024
_ROOMY_BYTES = 160 * 1024
_WIDE = 256  # lanes; beyond them a tile holds few heads
_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that peak - peak is never NaN
_MERGED_SPLITS, _MERGED_LANES = 32, 128
_FEW_SPLITS = tl.constexpr(4)


class Tile(NamedTuple):
    rows: int
    keys: int
    """It decides the rounding, so windows and chunks have the same."""
    warps: int
    stages: int


def attend(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    rotation: Rotation | None,
    layer: Attention,
    batch: Batch,
) -> Tensor:
    queries = rotate_and_store([queries, keys, values], rotation, layer, batch.columns)
    mixed = queries.new_empty(len(queries), layer.shape.heads * layer.shape.value_size)
    for segment in batch.segments:
        _attend_segment(queries, mixed, layer, batch, segment)
    return mixed


def _lanes(size: int) -> int:
    return max(next_power_of_2(size), 16)


def _attend_segment(
    queries: Tensor, mixed: Tensor, layer: Attention, batch: Batch, segment: Segment
) -> None:
    kv, shape, columns, (first, tokens, is_chunk) = layer.kv, layer.shape, batch.columns, segment
    size, block = shape.value_size, _lanes(shape.value_size)
    group, page_tokens = shape.heads // shape.kv_heads, kv.store.layout.page_tokens
    if block > _WIDE:
        group = max(count for count in range(1, _WINDOW_ROWS + 1) if not group % count)
    target, groups = platform.target(mixed.device), shape.heads // group
    tile = tile_for(target, is_chunk, group, block, mixed.itemsize, kv.scales is not None)
    starts = tile_starts(batch, segment, tile.rows // group) if is_chunk else None
    tiles = tokens if starts is None else len(starts)
    is_even = bool(shape.window and shape.window <= _EVEN_WINDOW)
    reach = kv.store.tables.shape[1] * page_tokens
    if is_chunk:
        reach = max(span.after.length + len(span.feed.tokens) for span in batch.spans)
    shortest = _SHORTEST_LATENT_SPLIT if shape.is_latent else _SHORTEST_SPLIT
    reach = min(reach, layer.window + tile.rows) if is_even else reach
    splits = _splits_within(reach, shortest, is_even)
    parts = (_CHUNK_PROGRAMS if is_chunk else _WINDOW_PROGRAMS) // (tiles * groups)
    fits = 4 * tokens * shape.heads * splits * size <= _MOST_MERGED_BYTES
    merges = not is_chunk or (parts > 1 and fits)
    entries = (tokens, shape.heads, splits) if merges else (1, 1, 1)
    totals = mixed.new_empty(*entries, size, dtype=float32)
    masses = mixed.new_empty(*entries, 2, dtype=float32)  # a peak and a sum of weights
    common = {
        "first": first,
        "splits": splits,
        "window": layer.window,
        "shortest": shortest,
        "is_even": is_even,
        "size": size,
        "code": 1 if kv.scales is None else LARGEST_CODE,
        **chaining(mixed),
        **dot_options(target),
    }
    _attend_part[tiles, groups, min(max(parts, 1), splits) if merges else 1](
        *(queries, kv.data, kv.scales, kv.store.tables, layer.sinks, mixed, totals, masses),
        *(starts, columns.slot, columns.position, columns.rank, columns.left),
        merges=int(merges),
        lines=kv.data.shape[1],
        table_width=kv.store.tables.shape[1],
        scale=shape.scale,
        softcap=shape.softcap,
        kv_heads=shape.kv_heads,
        groups=groups,
        group=group,
        key_size=shape.size,
        block=block,
        rest_block=_lanes(shape.size - size) if shape.is_latent else 0,
        page_tokens=page_tokens,
        tile_rows=tile.rows,
        key_block=min(tile.keys, page_tokens),
        narrowest=8 if target.backend == "cuda" else 16,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **common,
    )
    if merges:
        lanes = min(block, _MERGED_LANES)
        _merge[tokens, shape.heads, block // lanes](
            *(totals, masses, layer.sinks, mixed, columns.position, columns.left),
            split_block=_MERGED_SPLITS,
            lane_block=lanes,
            num_warps=max(lanes // 64, 1),
            **{"maxnreg": 168} if target.backend == "cuda" else {},  # or loads wait in turn
            **common,
        )


def _splits_within(keys: int, shortest: int, is_even: bool) -> int:
    """The most that so many keys touch."""
    even, doubling = keys // shortest, _DOUBLING.value
    level = 0 if is_even else (even // (2 * doubling)).bit_length()
    return int((even >> level) + level * doubling + 2)


@cache
def tile_for(
    target: platform.Target, is_chunk: bool, group: int, block: int, itemsize: int, int8: bool
) -> Tile:
    """The most rows, then the deepest pipeline, that fit. Else the least, and Triton decides."""
    is_chunk = is_chunk and itemsize == 2
    if target.arch == 75:
        itemsize = 4  # Triton has no tensor cores for Turing, and widens a product's operands
    is_cramped = is_radeon(target)
    # Wide heads gain by larger tiles, for which only a data centre's cards have room.
    more = 2 if block > 128 and itemsize == 2 and target.shared_bytes > _ROOMY_BYTES else 1
    keys = min(max(more * _KEY_BLOCK_BYTES // (block * itemsize), 16), 16 if is_cramped else 64)
    # These cards have other instructions for 64 rows, which add 8-bit operands in another order.
    has_both = target.backend == "cuda" and 90 <= int(target.arch) < 120 and itemsize == 2
    least = max(_CHUNK_ROWS if int8 and has_both else _WINDOW_ROWS, next_power_of_2(group))
    fewer = min(max(block // 64, 1), 4) if is_cramped else 1
    fewer *= max(block // _WIDE, 1)
    most = max(more * _CHUNK_ROWS // fewer, least) if is_chunk else least
    depths = (3, 2, 1) if target.backend == "cuda" else (1,) if is_cramped else (2, 1)
    for rows, stages in product((most, max(most // 2, least), least), depths):
        is_wide_dot = has_both and rows >= _CHUNK_ROWS  # they keep a buffer more
        buffers = max(2 * (stages - (not is_wide_dot)), 1)
        if (rows * (block + keys) + buffers * keys * block) * itemsize <= target.shared_bytes:
            break
    crowded = _CHUNK_ROWS * _WIDE + 1 if target.backend == "cuda" else 4096
    return Tile(rows, keys, 8 if rows > _CHUNK_ROWS or rows * block >= crowded else 4, stages)


@triton.jit
def _split_of(place: tl.tensor, shortest: tl.constexpr, is_even: tl.constexpr) -> tl.tensor:
    level = 0
    if not is_even:  # a float's exponent gives the length in bits
        above = 2 * (place // (2 * _DOUBLING * shortest)) + 1
        level = (above.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return (place // shortest >> level) + level * _DOUBLING


@triton.jit
def _start_of(split: tl.tensor, shortest: tl.constexpr, is_even: tl.constexpr) -> tl.tensor:
    level = 0 if is_even else tl.maximum(split // _DOUBLING - 1, 0)
    return (split - level * _DOUBLING) * shortest << level


@triton.jit
def _sink(pointer: tl.tensor) -> tl.tuple:
    """Its peak and its weight. It is folded in before the first split."""
    score = tl.load(pointer).to(tl.float32) * _LOG2_E
    return tl.ceil(score), tl.exp2(score - tl.ceil(score))


@triton.jit
def _folded(before: tl.tuple, peak: tl.tensor, mass: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Weights are relative to 2 to the power of their peak. An empty side changes no bit."""
    higher = tl.maximum(before[0], peak)
    old, new = tl.exp2(before[0] - higher), tl.exp2(peak - higher)
    mass = tl.fma(before[1], old, mass * new)
    return higher, mass, tl.fma(before[2], old[:, None], total * new[:, None])


@triton.jit(do_not_specialize=["first", "merges", "splits", "table_width", "window"])
def _attend_part(  # noqa: C901 (most of its branches are decided at compile time)
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    mixed: tl.tensor,
    totals: tl.tensor,
    masses: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    ranks: tl.tensor,
    lefts: tl.tensor,
    first: tl.tensor,
    merges: tl.tensor,
    splits: tl.tensor,
    lines: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    shortest: tl.constexpr,
    is_even: tl.constexpr,
    code: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    kv_heads: tl.constexpr,
    groups: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
    rest_block: tl.constexpr,
    page_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    key_block: tl.constexpr,
    narrowest: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """A tile of a feed's tokens, with a group of heads of one K/V head, over some splits or all.

    In MLA a key is its value and then a rest, so each line is loaded once.
    """
    token = first + tl.program_id(0) if starts is None else tl.load(starts + tl.program_id(0))
    kv_head = tl.program_id(1) // (groups // kv_heads)
    count = tl.minimum(tl.load(lefts + token), tile_rows // group)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    oldest, end = tl.maximum(position + 1 - window, 0), position + count
    first_split = _split_of(oldest, shortest, is_even)
    # The last are the longest, so they are begun first.
    last_split = tl.where(
        merges != 0, _split_of(end - 1, shortest, is_even) - tl.program_id(2), first_split
    )
    is_inner = tl.load(ranks + token) % (tile_rows // group) != 0
    # Not for padding, a token inside another program's tile, or if no split is left.
    has_work = (count > 0) & ~is_inner & (first_split <= last_split)
    table, earliest = tables + slot * table_width, oldest // key_block * key_block
    latest = tl.maximum(_start_of(last_split, shortest, is_even), earliest)
    first_page = tl.load(table + latest // page_tokens, has_work, 0)
    # A merge of many splits must not start early: its programs would gather on a few processors.
    take_turn(chained, yields=end - oldest <= _FEW_SPLITS * shortest)
    if not has_work:
        return

    rows, lanes = tl.arange(0, tile_rows), tl.arange(0, block)[None, :]
    real = rows < count * group
    heads = ((token + rows // group) * groups + tl.program_id(1)) * group + rows % group
    wanted = real[:, None] & (lanes < size)
    query = tl.load(queries + heads[:, None] * key_size + lanes, wanted, 0.0)
    if rest_block:
        rest = size + tl.arange(0, rest_block)[None, :]
        is_rest = real[:, None] & (rest < key_size)
        query_rest = tl.load(queries + heads[:, None] * key_size + rest, is_rest, 0.0)
    key_plane = kv_head.to(tl.int64) * lines
    to_values = 0 if rest_block else kv_heads * lines.to(tl.int64)
    offsets = tl.arange(0, key_block)
    cells = offsets[:, None] * key_size + lanes
    # `tl.sum` adds in an order that follows the tile. A product with ones does not.
    ones = tl.full((key_block, narrowest), 1, query.dtype)

    for back in range(0, last_split + 1 - first_split, tl.num_programs(2)):
        own_split = last_split - back
        start = tl.maximum(_start_of(own_split, shortest, is_even), earliest)
        split, boundary = own_split, _start_of(own_split + 1, shortest, is_even)
        stop = tl.where(merges != 0, tl.minimum(boundary, end), end)
        peak = tl.full((tile_rows,), _NO_PEAK, tl.float32)
        mass = tl.zeros((tile_rows, narrowest), tl.float32)
        total = tl.zeros((tile_rows, block), tl.float32)
        folded = peak, tl.zeros_like(peak), total
        if sinks is not None:
            sink, weight = _sink(sinks + heads % (groups * group))
            folded = tl.where(merges != 0, peak, sink), tl.where(merges != 0, 0.0, weight), total
        page = tl.load(table + start // page_tokens, back > 0, first_page)
        for at in range(start, stop, key_block):
            line = key_plane + page * page_tokens + at % page_tokens
            # A turn ahead, or this load would take a stage of the pipeline from the keys.
            page = tl.load(table + (at + key_block) // page_tokens, at + key_block < stop, 0)
            places = at + offsets
            # What the slot does not hold is not loaded: a weight of 0 would not stop a stale NaN.
            is_held = (places >= oldest) & (places < stop)
            held = is_held[:, None] & (lanes < size)
            if starts is not None:  # noqa: SIM102 (this one is decided at compile time)
                if at == boundary:
                    folded = _folded(folded, peak, tl.max(mass, 1), total)
                    peak = tl.full((tile_rows,), _NO_PEAK, tl.float32)
                    mass, total = tl.zeros_like(mass), tl.zeros_like(total)
                    split += 1
                    boundary = _start_of(split + 1, shortest, is_even)
            key = _widened(tl.load(cache + line * key_size + cells, held, 0), query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if rest_block:
                at_rest = cache + line * key_size + offsets[:, None] * key_size + rest
                key_rest = tl.load(at_rest, is_held[:, None] & (rest < key_size), 0)
                key_rest = _widened(key_rest, query.dtype)
                scores = tl.dot(query_rest, tl.trans(key_rest), scores, "ieee")
            if scales is not None:
                scores *= tl.load(scales + line + offsets, is_held, 0.0)[None, :]
            if softcap is not None:
                scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap / scale)
            if (at + key_block > position) | (at < end - window):
                age = (position + rows // group)[:, None] - places[None, :]
                scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
            higher = tl.maximum(peak, tl.ceil(tl.max(scores, 1) * (scale * _LOG2_E)))
            weights = tl.exp2(tl.fma(scores, scale * _LOG2_E, -higher[:, None]))
            fade, peak = tl.exp2(peak - higher)[:, None], higher
            mass = tl.dot(weights.to(query.dtype), ones, mass * fade, "ieee")
            if rest_block:
                value = key
            else:
                value = tl.load(cache + (line + to_values) * size + cells, held, 0)
                value = _widened(value, query.dtype)
            if scales is not None:
                # Times the largest code, or in float16 a small weight would vanish.
                value_scales = tl.load(scales + line + to_values + offsets, is_held, 0.0)
                weights *= value_scales[None, :] * code
            total = tl.dot(weights.to(query.dtype), value, total * fade, "ieee")

        summed = peak, tl.max(mass, 1), total
        if starts is not None:
            summed = _folded(folded, summed[0], summed[1], summed[2])
            if merges == 0:
                mean = summed[2] / (summed[1] * code)[:, None]
                tl.store(mixed + heads[:, None] * size + lanes, mean, wanted)
        if merges != 0:
            entries = (heads - first * groups * group) * splits + own_split % splits
            tl.store(masses + 2 * entries, summed[0], real)
            tl.store(masses + 2 * entries + 1, summed[1], real)
            tl.store(totals + entries.to(tl.int64)[:, None] * size + lanes, summed[2], wanted)


@triton.jit
def _widened(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A code is exact in any type. Rounding it to bfloat16 would cost a Radeon its registers."""
    if (dtype == tl.bfloat16) & (codes.dtype == tl.int8):
        bits = codes.to(tl.float32).to(tl.int32, bitcast=True)
        return (bits >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return codes.to(dtype)


@triton.jit(do_not_specialize=["first", "splits", "window"])
def _merge(
    totals: tl.tensor,
    masses: tl.tensor,
    sinks: tl.tensor,
    mixed: tl.tensor,
    positions: tl.tensor,
    lefts: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    shortest: tl.constexpr,
    is_even: tl.constexpr,
    code: tl.constexpr,
    size: tl.constexpr,
    split_block: tl.constexpr,
    lane_block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Folds the splits of some lanes of one head of one token, and zeroes a graph's padding."""
    token, head = first + tl.program_id(0), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    real, position = tl.load(lefts + token) > 0, tl.load(positions + token)
    lanes = tl.program_id(2) * lane_block + tl.arange(0, lane_block)
    peak, mass = tl.full((), _NO_PEAK, tl.float32), tl.zeros((), tl.float32)
    if sinks is not None:
        peak, mass = _sink(sinks + tl.program_id(1))
    folded = peak, mass, tl.zeros((lane_block,), tl.float32)
    earliest = _split_of(tl.maximum(position + 1 - window, 0), shortest, is_even)
    end = tl.where(real, _split_of(position, shortest, is_even) + 1, 0)
    own = masses + 2 * head * splits, totals + (head * splits).to(tl.int64) * size + lanes
    take_turn(chained, True)
    for start in tl.range(earliest, end, split_block, num_stages=1):
        run = start % splits, end - start, splits
        if end - start > _FEW_SPLITS:
            folded = _with_splits(folded, own, run, lanes < size, size, is_even, split_block)
        else:
            folded = _with_splits(folded, own, run, lanes < size, size, is_even, _FEW_SPLITS)
    mean = folded[2] / (folded[1] * code)
    cells = (first * tl.num_programs(1) + head) * size + lanes
    tl.store(mixed + cells, tl.where(real, mean, 0.0), lanes < size)


@triton.jit
def _with_splits(
    folded: tl.tuple,
    stored: tl.tuple,
    run: tl.tuple,
    inside: tl.tensor,
    size: tl.constexpr,
    is_even: tl.constexpr,
    most: tl.constexpr,
) -> tl.tuple:
    """Adds a run of splits in order. All are asked for first, so that memory is awaited once."""
    first, count, splits = run
    higher = folded[0]
    parts: tl.tuple = ()
    for step in tl.static_range(most):
        place = first + step
        if is_even:  # a sliding window's splits lie in a ring
            place = tl.where(place < splits, place, place - splits)
        peak = tl.load(stored[0] + 2 * place, step < count, _NO_PEAK)
        weight = tl.load(stored[0] + 2 * place + 1, step < count, 0.0)
        part = tl.load(stored[1] + place * size, inside & (step < count), 0.0)
        higher = tl.maximum(higher, peak)
        parts = parts + ((peak, weight, part),)  # noqa: RUF005 (Triton has no starred tuples)
    fade = tl.exp2(folded[0] - higher)
    mass, total = folded[1] * fade, folded[2] * fade
    for step in tl.static_range(most):
        peak, weight, part = parts[step]
        factor = tl.exp2(peak - higher)
        mass, total = tl.fma(weight, factor, mass), tl.fma(part, factor, total)
    return higher, mass, total
