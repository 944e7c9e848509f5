"""Decides, before any weight is read, which layers go where and how large the KV cache is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from strata.config import Config
from strata.errors import InputError, OutOfMemoryError
from strata.models.checks import check_pool
from strata.models.pytorch.devices import Share
from strata.models.pytorch.memory import ADVICE, gibibytes
from strata.models.pytorch.state.kv import KvLayout

_USABLE = 0.9  # of free memory; the rest is for a pass's temporaries and graphs
_DEFAULT_SHARE = 0.5  # of what the weights leave, so that a draft model or a replica fits too
_CONTEXT_STEP = 256
_MOST_TOKENS = 2**24
_CPU_PAGE, GPU_PAGE = 16, 64
_CPU_CHUNK, _GPU_CHUNK = 256, 4096
_SLIDING_CHUNK = 2048  # each slot's ring holds a chunk beside its window
_PLANNED_CONTEXT = 4096  # what a split leaves room for when no context is given


class Cost(NamedTuple):
    """Bytes for one layer."""

    fixed: int
    """Its weights, and the state of all slots."""
    per_token: int
    """Of the pool."""


class Footprint(NamedTuple):
    embedding: int
    layers: Sequence[Cost]
    head: int
    tied: bool
    """Whether the head shares the embedding's memory when they are on one device."""
    longest: int
    """The context that the model was made for."""
    mtp: int = 0
    """What an MTP head adds to the last stage. Its K/V counts as the last layer's."""
    slides: bool = False
    """Whether some layers have a sliding window."""


class Placement(NamedTuple):
    stages: list[tuple[torch.device, range]]
    context: int
    pool: int
    """The tokens that the KV cache holds."""
    layout: KvLayout
    growth: "Growth | None" = None


class Growth(NamedTuple):
    """How far the pool may grow, once a trial pass has shown what the GPUs have left."""

    share: float
    context: int
    pool: int


def layout_for(
    shares: Sequence[Share], longest: int, options: Config, slides: bool = False
) -> KvLayout:
    """A GPU reads a page as one tile. The CPU is slow to prefill what a page's rounding loses."""
    kinds = {share.device.type == "cpu" for share in shares}
    on_gpu = _SLIDING_CHUNK if slides else _GPU_CHUNK
    return KvLayout(
        page_tokens=_CPU_PAGE if kinds == {True} else GPU_PAGE,
        max_chunk=on_gpu if kinds == {False} else _CPU_CHUNK,
        open_passes=min(len(shares), 2),
        longest=options.context or longest,
        int8=options.kv_dtype == "int8",
    )


def place(
    footprint: Footprint,
    shares: Sequence[Share],
    options: Config,
    free: Mapping[torch.device, int],
) -> Placement:
    context = options.context
    if context and context > footprint.longest:
        raise InputError(f"--context {context} is more than this model's {footprint.longest}")
    room = {share.device: free[share.device] * _USABLE for share in shares}
    first, last = shares[0].device, shares[-1].device
    room[first] -= footprint.embedding
    room[last] -= 0 if footprint.tied and first == last else footprint.head
    room[last] -= footprint.mtp
    if footprint.mtp and first != last and not footprint.tied:
        room[last] -= footprint.embedding  # the head embeds its own drafts
    planned = context or min(_PLANNED_CONTEXT, footprint.longest)
    costs = [cost.fixed + cost.per_token * planned for cost in footprint.layers]
    bounds = pairwise(accumulate(_counts(shares, costs, room), initial=0))
    stages = [(share.device, range(*pair)) for share, pair in zip(shares, bounds, strict=True)]

    fitting = {}
    for device, left in room.items():
        held = [footprint.layers[n] for home, layers in stages if home == device for n in layers]
        left -= sum(cost.fixed for cost in held)
        per_token = max(1, sum(cost.per_token for cost in held))
        least = _given_pool(footprint, options) or context or min(_CONTEXT_STEP, footprint.longest)
        if (short := least * per_token - left) > 0:
            needed, found = gibibytes(free[device] + short / _USABLE), gibibytes(free[device])
            what = "that KV cache" if options.kv_cache_mib else f"a context of {least}"
            raise OutOfMemoryError(
                f"the model does not fit: with {what} it needs {needed} on "
                f"{device}, which has {found} free; {ADVICE}"
            )
        fitting[device] = int(left / per_token)
    layout = layout_for(shares, footprint.longest, options, footprint.slides)
    return _sized(Placement(stages, 0, 0, layout), footprint, options, fitting)


def _given_pool(footprint: Footprint, options: Config) -> int | None:
    per_token = sum(cost.per_token for cost in footprint.layers)
    return options.kv_cache_mib * 2**20 // per_token if options.kv_cache_mib and per_token else None


def _sized(
    placement: Placement, footprint: Footprint, options: Config, fitting: Mapping[torch.device, int]
) -> Placement:
    """`fitting` is how many tokens each device has room for."""
    longest = options.context or footprint.longest
    if (pool := _given_pool(footprint, options)) is not None:
        check_pool(options, pool, options.context or 0)
        return placement._replace(context=min(longest, pool), pool=pool)
    default = int(min(fitting.values()) * _DEFAULT_SHARE) // _CONTEXT_STEP * _CONTEXT_STEP
    usable = min(fitting.values()) if options.context else max(default, _CONTEXT_STEP)
    context = min(longest, usable)
    pool = min(options.reserving_slots * context, usable)
    # Host memory is the system's and the offloaded pages', so a stage there keeps the pool small.
    if options.memory_share is None or any(device.type == "cpu" for device in fitting):
        return placement._replace(context=context, pool=pool)
    most = options.slots * options.context if options.context else _MOST_TOKENS
    growth = Growth(options.memory_share, min(longest, *fitting.values()), most)
    least = options.context or min(context, max(int(context * growth.share), _CONTEXT_STEP))
    return placement._replace(context=least, pool=least, growth=growth)


def _counts(
    shares: Sequence[Share], costs: Sequence[int], room: Mapping[torch.device, float]
) -> list[int]:
    """Layers for each stage. Each goes to the emptiest GPU, and to the CPU if none has room."""
    counts = [share.layers or 1 for share in shares]
    unsized = [stage for stage, share in enumerate(shares) if share.layers is None]
    spare = len(costs) - sum(counts)
    if spare < 0 or (spare and not unsized):
        raise InputError(f"--layer-split places {sum(counts)} layers; the model has {len(costs)}")
    cost = sum(costs) / len(costs)
    taken: Counter[torch.device] = Counter()
    for share, count in zip(shares, counts, strict=True):
        taken[share.device] += count

    def merit(stage: int) -> tuple[bool, bool, float, int]:
        device = shares[stage].device
        headroom = room[device] / ((taken[device] + 1) * cost)
        return headroom >= 1, headroom >= 1 and device.type != "cpu", headroom, -counts[stage]

    for _ in range(spare):
        stage = max(unsized, key=merit)
        counts[stage] += 1
        taken[shares[stage].device] += 1
    return counts
