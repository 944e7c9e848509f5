"""The step before attention: normalise and rotate each head, and store keys and values."""

# mypy: allow-untyped-decorators

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from strata.models.pytorch.batch import Columns
from strata.models.pytorch.ops.fused.launch import chaining, next_power_of_2, take_turn
from strata.models.pytorch.state.attention import Attention, Rotation
from strata.models.pytorch.state.kv import LARGEST_CODE

_TILE = 1024  # lanes of several heads, since a program for each costs more than its work
_LARGEST_CODE = tl.constexpr(LARGEST_CODE)


def rotate_and_store(
    parts: list[Tensor | None], rotation: Rotation | None, layer: Attention, columns: Columns
) -> Tensor:
    """`parts` are the queries, and the keys and values if there are any."""
    given, kv, shape = [part for part in parts if part is not None], layer.kv, layer.shape
    queries = given[0].new_empty(given[0].shape)
    strides = [step for part in parts for step in ((0, 0) if part is None else part.stride()[:2])]
    block = next_power_of_2(shape.size)
    together = gcd(shape.heads, shape.kv_heads, max(_TILE // block, 1))
    _place_heads[len(queries), sum(part.shape[1] for part in given) // together](
        *(*parts, *strides),
        *(norm and norm.weight for norm in layer.norms),
        *(norm and norm.epsilon for norm in layer.norms),
        *(rotation or (None, None)),
        *(queries, kv.data, kv.scales, kv.store.tables),
        *(columns.slot, columns.position, columns.left),
        lines=kv.data.shape[1],
        table_width=kv.store.tables.shape[1],
        page_tokens=kv.store.layout.page_tokens,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        size=shape.size,
        normed=shape.value_size,
        turned=rotation.sine.shape[1] if rotation else 0,
        together=together,
        block=block,
        num_warps=max(together * block // 256, 1),
        **chaining(queries),
    )
    return queries


@triton.jit(do_not_specialize=["table_width"])
def _place_heads(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_token_step: tl.tensor,
    query_head_step: tl.tensor,
    key_token_step: tl.tensor,
    key_head_step: tl.tensor,
    value_token_step: tl.tensor,
    value_head_step: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    query_epsilon: tl.constexpr,
    key_epsilon: tl.constexpr,
    value_epsilon: tl.constexpr,
    cosines: tl.tensor,
    sines: tl.tensor,
    placed: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    lefts: tl.tensor,
    lines: tl.tensor,
    table_width: tl.tensor,
    page_tokens: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    normed: tl.constexpr,
    turned: tl.constexpr,
    together: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Some heads of one token: queries go to `placed`, keys and values to the cache."""
    token, first = tl.program_id(0), tl.program_id(1) * together
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token)
    page = tl.load(tables + slot * table_width + position // page_tokens).to(tl.int64)
    head, lanes = first + tl.arange(0, together)[:, None], tl.arange(0, block)[None, :]
    real = tl.load(lefts + token) > 0
    line = (head - heads).to(tl.int64) * lines + page * page_tokens + position % page_tokens
    take_turn(chained)
    if first < heads:
        query = queries + token * query_token_step + head * query_head_step
        row = _prepared(
            query, query_weight, query_epsilon, cosines, sines, size, normed, turned, block
        )
        tl.store(placed + (token * heads + head) * size + lanes, row, real & (lanes < size))
    elif first < heads + kv_heads:
        if keys is not None:
            key = keys + token * key_token_step + (head - heads) * key_head_step
            row = _prepared(
                key, key_weight, key_epsilon, cosines, sines, size, normed, turned, block
            )
            _store(row, cache, scales, line, real, size)
    elif values is not None:
        value = values + token * value_token_step + (head - heads - kv_heads) * value_head_step
        row = _prepared(value, value_weight, value_epsilon, None, None, size, normed, 0, block)
        _store(row, cache, scales, line, real, size)


@triton.jit
def _prepared(
    source: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.constexpr,
    cosines: tl.tensor,
    sines: tl.tensor,
    size: tl.constexpr,
    normed: tl.constexpr,
    turned: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Heads in float32. The rotary lanes are the first, or those that follow a latent."""
    lanes = tl.arange(0, block)[None, :]
    row = tl.load(source + lanes, lanes < size, 0.0).to(tl.float32)
    if turned:
        angles = lanes - normed % size
        turns = (angles >= 0) & (angles < turned)
        partners = tl.where(angles < turned // 2, lanes + turned // 2, lanes - turned // 2)
        other = tl.load(source + partners, turns, 0.0).to(tl.float32)
    if epsilon is not None:
        squares = tl.sum(tl.where(lanes < normed, row * row, 0.0), 1, keep_dims=True)
        scale = tl.rsqrt(squares / normed + epsilon)
        row = _scaled(row, scale, weight, lanes, lanes < normed)
        if turned:
            other = _scaled(other, scale, weight, partners, turns & (lanes < normed))
    if turned:
        at = tl.program_id(0) * turned + angles
        other = tl.where(angles < turned // 2, -other, other)
        row = row * tl.load(cosines + at, turns, 1.0) + other * tl.load(sines + at, turns, 0.0)
    return row


@triton.jit
def _scaled(
    row: tl.tensor, scale: tl.tensor, weight: tl.tensor, lanes: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if weight is not None:
        scale = scale * tl.load(weight + lanes, inside, 0.0)
    return tl.where(inside, row * scale, row)


@triton.jit
def _store(
    row: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    real: tl.tensor,
    size: tl.constexpr,
) -> None:
    lanes = tl.arange(0, row.shape[1])[None, :]
    if scales is not None:
        step = tl.max(tl.abs(row), 1, keep_dims=True) / _LARGEST_CODE
        step += 0 * tl.sum(row, 1, keep_dims=True)  # `max` drops a NaN
        tl.store(scales + line, step, real)
        row = tl.floor(tl.where(step > 0, row / step, 0.0) + 0.5)
    tl.store(cache + line * size + lanes, row, real & (lanes < size))
