"""A mixture of experts that reads only the experts chosen, and sums them in one order."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.models.pytorch import platform
from strata.models.pytorch.experts import Experts, Routing
from strata.models.pytorch.ops.fused.launch import cdiv, chaining, next_power_of_2, take_turn
from strata.models.pytorch.ops.fused.matmul import Choices, multiply
from strata.models.pytorch.ops.fused.tiles import rows_for
from strata.models.pytorch.quant.layouts import Packed, parts_of

_SUM_BLOCK, _GROUP_BLOCK = 512, 2048


def route(given: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = given.shape
    weights = given.new_empty(tokens, routing.top_k)
    chosen = given.new_empty(tokens, routing.top_k, dtype=torch.int64)
    _route[(tokens,)](
        *(given.contiguous(), routing.bias, weights, chosen),
        experts=experts,
        count=routing.top_k,
        normalised=routing.normalised,
        scale=routing.scale,
        groups=routing.groups,
        kept_groups=routing.kept_groups,
        block=next_power_of_2(experts),
        num_warps=1,
        **chaining(given),
    )
    return weights, chosen


@triton.jit
def _route(
    given: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    experts: tl.constexpr,
    count: tl.constexpr,
    normalised: tl.constexpr,
    scale: tl.constexpr,
    groups: tl.constexpr,
    kept_groups: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    take_turn(chained)
    token, numbers = tl.program_id(0), tl.arange(0, block)
    inside = numbers < experts
    merits = tl.load(given + token * experts + numbers, inside, -float("inf")).to(tl.float32)
    if bias is None:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = merits
        merits = scores + tl.load(bias + numbers, inside, 0.0)
    # A NaN must still choose an expert that exists. It reaches the logits by the weights.
    merits = tl.where(inside, tl.where(merits > -1e30, merits, -1e30), -float("inf"))
    if kept_groups < groups:
        homes, sums = numbers // (experts // groups), tl.full((block,), -float("inf"), tl.float32)
        for group in range(groups):
            own = tl.where(homes == group, merits, -float("inf"))
            second = tl.max(tl.where(numbers == tl.argmax(own, 0), -float("inf"), own))
            sums = tl.where(homes == group, tl.max(own) + second, sums)
        for _ in range(kept_groups):
            sums = tl.where(homes == tl.argmax(sums, 0) // (experts // groups), -float("inf"), sums)
        merits = tl.where(sums == -float("inf"), merits, -float("inf"))
    ranks = tl.full((block,), count, tl.int32)
    for rank in range(count):
        is_best = numbers == tl.argmax(merits, 0)
        ranks, merits = tl.where(is_best, rank, ranks), tl.where(is_best, -float("inf"), merits)
    if normalised:
        scores /= tl.sum(tl.where(ranks < count, scores, 0.0)) + 1e-20
    tl.store(weights + token * count + ranks, scores * scale, ranks < count)
    tl.store(chosen + token * count + ranks, numbers, ranks < count)


def mix_experts(
    rows: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, shared: Tensor | None
) -> Tensor:
    (tokens, count), chosen = chosen.shape, chosen.contiguous()
    up, down = zip(experts.matrices, experts.biases, strict=True)
    members = _members(chosen, experts)
    inner = multiply(rows, *up, gate=experts.gate, choices=Choices(chosen, count, members))
    inner = inner if experts.gate else experts.activate(inner)
    outputs = multiply(inner, *down, choices=Choices(chosen, 1, members))
    mixed = rows.new_empty(tokens, width := outputs.shape[1])
    _weighted_sum[tokens, cdiv(width, _SUM_BLOCK)](
        *(outputs, weights.contiguous(), None if shared is None else shared.contiguous(), mixed),
        *(count, width, _SUM_BLOCK),
        **chaining(rows),
    )
    return mixed


def _members(chosen: Tensor, layer: Experts) -> Tensor | None:
    """The choices in tiles of one expert each, unless too few would share one."""
    count, experts = chosen.numel(), layer.matrices[0].shape[0]
    if count <= experts:
        return None
    is_packed = all(isinstance(part, Packed) for each in layer.matrices for part in parts_of(each))
    height = rows_for(platform.target(chosen.device), count // experts, is_packed)
    members = chosen.new_empty(count // height + experts, height, dtype=torch.int32)
    _group[(experts,)](chosen, members, count, height, _GROUP_BLOCK, **chaining(chosen))
    return members


@triton.jit(do_not_specialize=["count", "height"])
def _group(
    chosen: tl.tensor,
    members: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Each expert has one tile more than its choices fill, so it can find its own alone."""
    take_turn(chained)
    expert, numbers = tl.program_id(0), tl.arange(0, block)
    earlier = tl.zeros((block,), tl.int32)
    for start in range(0, count, block):
        earlier += tl.load(chosen + start + numbers, start + numbers < count, expert) < expert
    before = tl.sum(earlier)
    first = (before // height + expert) * height
    place = first
    for start in range(0, count, block):
        is_own = tl.load(chosen + start + numbers, start + numbers < count, -1) == expert
        tl.store(members + place + tl.cumsum(is_own.to(tl.int32)) - 1, start + numbers, is_own)
        place += tl.sum(is_own.to(tl.int32))
    end = ((before + place - first) // height + expert + 1) * height
    tl.store(members + place + numbers, -1, place + numbers < end)


@triton.jit
def _weighted_sum(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    mixed: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    take_turn(chained)
    token, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    if shared is not None:
        total += tl.load(shared + token * width + columns, columns < width, 0.0).to(tl.float32)
    for rank in tl.static_range(count):
        output = tl.load(outputs + (token * count + rank) * width + columns, columns < width, 0.0)
        total += output.to(tl.float32) * tl.load(weights + token * count + rank).to(tl.float32)
    tl.store(mixed + token * width + columns, total, columns < width)
