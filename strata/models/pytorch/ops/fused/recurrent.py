"""Convolutions, and with them the gated delta rule and Mamba 2, a token at a time.

The chunked form of either would round a prefilled token unlike a decoded one. So all that does not
depend on the state is prepared for every token at once, and a short loop does the rest.

A feed's inputs are numbered from the start of the log that it follows: the convolution's
lookback, then the pending drafts, then the feed's own tokens.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor, float32

from strata.config import MAX_WINDOW_ROWS
from strata.models.pytorch.batch import Batch
from strata.models.pytorch.ops.fused.launch import (
    cdiv,
    chaining,
    next_power_of_2,
    take_turn,
    tile_starts,
)
from strata.models.pytorch.ops.fused.rowwise import inverse_rms
from strata.models.pytorch.state.recurrent import Convolution, Recurrence

_VALUE_BLOCK, _CHANNEL_BLOCK = 16, 256
_SCAN_WARPS, _SCAN_STAGES = 1, 4
_MOST_PENDING = tl.constexpr(MAX_WINDOW_ROWS - 1)


def convolve(inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
    columns, mixed = batch.columns, inputs.new_zeros(inputs.shape)
    _convolve[len(inputs), cdiv(layer.logged, _CHANNEL_BLOCK)](
        *(inputs.contiguous(), mixed, layer.logs, layer.taps, layer.bias),
        *(columns.rank, columns.left, columns.drafts),
        *(columns.source, columns.pending, columns.target),
        width=layer.logged,
        log_rows=layer.logs.shape[1],
        lookback=layer.lookback,
        block=_CHANNEL_BLOCK,
        **chaining(inputs),
    )
    return mixed


def recur(projected: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
    columns, (tokens, width) = batch.columns, projected.shape
    mixed = projected.new_empty(tokens, layer.heads, layer.value_size)
    # A step is four rates for each head, and a token's queries, keys and values.
    step_width = cdiv(4 * layer.heads + len(layer.taps), 16) * 16
    steps = projected.new_empty(
        layer.versions * _MOST_PENDING.value + tokens, step_width, dtype=float32
    )
    shape = {
        "step_width": step_width,
        "versions": layer.versions,
        "key_heads": layer.key_heads,
        "heads": layer.heads,
        "key_size": layer.key_size,
        "value_size": layer.value_size,
        "key_block": next_power_of_2(layer.key_size),
        **chaining(projected),
    }
    _prepare[tokens, layer.heads](
        *(projected, steps, layer.logs, layer.taps, layer.bias, layer.decay, layer.decay_bias),
        *(columns.rank, columns.left, columns.drafts),
        *(columns.source, columns.pending, columns.target),
        is_delta=layer.skip is None,
        least_step=layer.step_limits[0],
        most_step=min(layer.step_limits[1], 1e30),
        width=width,
        logged=layer.logged,
        log_rows=layer.logs.shape[1],
        lookback=layer.lookback,
        value_block=next_power_of_2(layer.value_size),
        log_block=next_power_of_2(cdiv(layer.logged, layer.heads)),
        sharing_block=next_power_of_2(layer.heads // layer.key_heads),
        num_warps=1,
        **shape,
    )
    for segment in batch.segments:
        starts = tile_starts(batch, segment, None) if segment.is_chunk else columns.rank
        feeds = len(starts) if segment.is_chunk else segment.tokens
        _scan[feeds, layer.heads, cdiv(layer.value_size, _VALUE_BLOCK)](
            *(steps, mixed, layer.states, layer.skip, starts, int(segment.is_chunk), segment.first),
            *(columns.rank, columns.left, columns.drafts),
            *(columns.source, columns.pending, columns.target),
            value_block=_VALUE_BLOCK,
            stages=_SCAN_STAGES,
            num_warps=_SCAN_WARPS,
            # Programs that start early gather on a few processors, which a long loop would feel.
            **shape | (chaining(projected, False) if segment.is_chunk else {}),
        )
    return mixed


@triton.jit
def _input(feed: tl.tuple, number: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Columns of one of a feed's inputs. Triton 3.6 for AMD cannot choose between two pointers."""
    log, logged, earlier, fresh, width = feed
    old = tl.load(log + number * logged + columns, inside & (number < earlier), 0.0)
    new = tl.load(fresh + (number - earlier) * width + columns, inside & (number >= earlier), 0.0)
    return tl.where(number < earlier, old, new)


@triton.jit
def _convolved(
    feed: tl.tuple,
    number: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    lookback: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(lookback + 1):
        row = _input(feed, number - lookback + tap, channels, inside)
        weight = tl.load(taps + channels * (lookback + 1) + tap, inside, 0.0)
        total += row.to(tl.float32) * weight.to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def _silu(row: tl.tensor) -> tl.tensor:
    return row * tl.sigmoid(row)


@triton.jit
def _convolve(
    inputs: tl.tensor,
    mixed: tl.tensor,
    logs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    ranks: tl.tensor,
    lefts: tl.tensor,
    drafts: tl.tensor,
    sources: tl.tensor,
    pending: tl.tensor,
    targets: tl.tensor,
    width: tl.constexpr,
    log_rows: tl.constexpr,
    lookback: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Some channels of one token. A feed's last token also stores its log."""
    take_turn(chained)
    token = tl.program_id(0)
    rank, left = tl.load(ranks + token), tl.load(lefts + token)
    if left == 0:
        return
    source, target = tl.load(sources + token).to(tl.int64), tl.load(targets + token).to(tl.int64)
    earlier = lookback + tl.load(pending + token)
    feed = (
        logs + source * log_rows * width,
        width,
        earlier,
        inputs + (token - rank) * width,
        width,
    )
    channels = tl.program_id(1) * block + tl.arange(0, block)
    row = _convolved(feed, earlier + rank, channels, channels < width, taps, bias, lookback)
    tl.store(mixed + token * width + channels, row, channels < width)
    if left == 1:
        end = earlier + rank + 1
        first = end - tl.load(drafts + token) - lookback
        _copy_inputs(feed, first, end, logs + target * log_rows * width, width, block)


@triton.jit
def _prepare(
    projected: tl.tensor,
    steps: tl.tensor,
    logs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    decays: tl.tensor,
    decay_biases: tl.tensor,
    ranks: tl.tensor,
    lefts: tl.tensor,
    drafts: tl.tensor,
    sources: tl.tensor,
    pending: tl.tensor,
    targets: tl.tensor,
    is_delta: tl.constexpr,
    least_step: tl.constexpr,
    most_step: tl.constexpr,
    width: tl.constexpr,
    logged: tl.constexpr,
    log_rows: tl.constexpr,
    lookback: tl.constexpr,
    log_block: tl.constexpr,
    sharing_block: tl.constexpr,
    step_width: tl.constexpr,
    versions: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """One head's step of one token. A feed's first adds pending drafts, and its last the log."""
    token, head = tl.program_id(0), tl.program_id(1)
    rank, left = tl.load(ranks + token), tl.load(lefts + token)
    source, target = tl.load(sources + token).to(tl.int64), tl.load(targets + token).to(tl.int64)
    earlier = lookback + tl.load(pending + token)
    take_turn(chained)
    if left == 0:
        return
    fresh = projected + (token - rank) * width
    feed = (logs + source * log_rows * logged, logged, earlier, fresh, width)
    keys, values = tl.arange(0, key_block), tl.arange(0, value_block)
    is_key, is_value = keys < key_size, values < value_size
    query_at = head // (heads // key_heads) * key_size + keys
    key_at = query_at + key_heads * key_size
    value_at = 2 * key_heads * key_size + head * value_size + values
    step_at, sharing = logged - heads + head, tl.arange(0, sharing_block)
    decay, decay_bias = tl.load(decays + head), tl.load(decay_biases + head)

    end = earlier + rank + 1
    for number in range(tl.where(rank == 0, lookback, end - 1), end):
        row = _step(steps, number - earlier, token - rank, source, versions, step_width)
        if head % (heads // key_heads) == 0:  # for all the heads that share its keys
            query = _silu(_convolved(feed, number, query_at, is_key, taps, bias, lookback))
            key = _silu(_convolved(feed, number, key_at, is_key, taps, bias, lookback))
            if is_delta:
                query *= inverse_rms(query, 1, 1e-6) * key_size**-0.5
                key *= inverse_rms(key, 1, 1e-6)
            tl.store(row + 4 * heads + query_at, query, is_key)
            tl.store(row + 4 * heads + key_at, key, is_key)
            overlap = tl.sum(query * key)
            tl.store(row + 4 * (head + sharing) + 2, overlap, sharing < heads // key_heads)
        value = _silu(_convolved(feed, number, value_at, is_value, taps, bias, lookback))
        rate = _input(feed, number, step_at, head < heads).to(tl.float32) + decay_bias
        step = tl.where(rate > 20, rate, tl.log(1 + tl.exp(rate)))
        if is_delta:
            write = tl.sigmoid(_input(feed, number, step_at - heads, head < heads).to(tl.float32))
        else:
            step = tl.where(
                step < least_step, least_step, tl.where(step > most_step, most_step, step)
            )
            write = step
        tl.store(row + 4 * heads + value_at, value, is_value)
        tl.store(row + 4 * head, tl.exp(decay * step))
        tl.store(row + 4 * head + 1, write)
    if left == 1:
        first = end - tl.load(drafts + token) - lookback
        _copy_inputs(feed, first, end, logs + target * log_rows * logged, logged, log_block)


@triton.jit
def _step(
    steps: tl.tensor,
    rank: tl.tensor,
    first: tl.tensor,
    source: tl.tensor,
    versions: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Where a step lies. Pending drafts have negative ranks, and places by their version."""
    start = tl.where(rank < 0, (source + 1) * _MOST_PENDING, versions * _MOST_PENDING + first)
    return steps + (start + rank) * width


@triton.jit(do_not_specialize=["is_listed", "first"])
def _scan(
    steps: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    skips: tl.tensor,
    starts: tl.tensor,
    is_listed: tl.tensor,
    first: tl.tensor,
    ranks: tl.tensor,
    lefts: tl.tensor,
    drafts: tl.tensor,
    sources: tl.tensor,
    pending: tl.tensor,
    targets: tl.tensor,
    step_width: tl.constexpr,
    versions: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    stages: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Some value columns of one head, through the feed that starts at this token."""
    token = tl.load(starts + tl.program_id(0), is_listed != 0, first + tl.program_id(0))
    head, count, keys = tl.program_id(1), tl.load(lefts + token), tl.arange(0, key_block)
    source, target = tl.load(sources + token).to(tl.int64), tl.load(targets + token).to(tl.int64)
    earliest, last_sure = -tl.load(pending + token), count - tl.load(drafts + token) - 1
    values = tl.program_id(2) * value_block + tl.arange(0, value_block)
    is_key, is_value = keys < key_size, values < value_size
    outputs = mixed + (token * heads + head) * value_size + values
    is_inner = tl.load(ranks + token) != 0
    take_turn(chained)
    if is_inner:
        return
    if count == 0:  # padding
        tl.store(outputs, 0.0, is_value)
        return

    query_at = 4 * heads + head // (heads // key_heads) * key_size + keys
    value_at = 4 * heads + 2 * key_heads * key_size + head * value_size + values
    cells = states + (head * key_size + keys[:, None]) * value_size + values[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    state = tl.load(cells + source * (heads * key_size * value_size), is_cell, 0.0)
    skip = None if skips is None else tl.load(skips + head)
    for rank in tl.range(earliest, count, num_stages=stages):
        row = _step(steps, rank, token, source, versions, step_width)
        query = tl.load(row + query_at, is_key, 0.0)[:, None]
        key = tl.load(row + key_heads * key_size + query_at, is_key, 0.0)[:, None]
        value = tl.load(row + value_at, is_value, 0.0)
        even, odd = tl.load(row + 4 * head + tl.arange(0, 4)).reshape(1, 2, 2).split()
        fade, overlap = even.split()
        write, _ = odd.split()
        # Both sums are of the old state, so that neither waits for the other.
        read = fade * tl.sum(state * query, 0)
        if skips is None:
            change = write * (value - fade * tl.sum(state * key, 0))
        else:
            change, read = write * value, read + skip * value
        state = state * fade[:, None] + key * change[None, :]
        tl.store(
            outputs + rank * heads * value_size, read + overlap * change, is_value & (rank >= 0)
        )
        if rank == last_sure:
            tl.store(cells + target * (heads * key_size * value_size), state, is_cell)


@triton.jit
def _copy_inputs(
    feed: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    log: tl.tensor,
    logged: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The programs of a token copy a block of columns each."""
    columns = tl.program_id(1) * block + tl.arange(0, block)
    for number in range(first, end):
        entry = _input(feed, number, columns, columns < logged)
        tl.store(log + (number - first) * logged + columns, entry, columns < logged)
