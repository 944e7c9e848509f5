"""Decides, before any weight is read, which layers go where and how long a context fits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from strata.errors import InputError, OutOfMemoryError
from strata.models.pytorch.devices import Share
from strata.models.pytorch.memory import ADVICE, gibibytes

_USABLE = 0.9  # of free memory; the rest is for a pass's temporaries and graphs
_DEFAULT_SHARE = 0.5  # of what the weights leave, so that a draft model or a replica fits too
_CONTEXT_STEP = 256
_PLANNED_CONTEXT = 4096  # what a split leaves room for when no context is given


class Cost(NamedTuple):
    """Bytes for one layer of all slots."""

    fixed: int
    per_token: int


class Footprint(NamedTuple):
    embedding: int
    layers: Sequence[Cost]
    head: int
    tied: bool
    """Whether the head shares the embedding's memory when they are on one device."""
    longest: int
    """The context that the model was made for."""


class Placement(NamedTuple):
    stages: list[tuple[torch.device, range]]
    context: int


def place(
    footprint: Footprint,
    shares: Sequence[Share],
    context: int | None,
    free: Mapping[torch.device, int],
) -> Placement:
    if context and context > footprint.longest:
        raise InputError(f"--context {context} is more than this model's {footprint.longest}")
    room = {share.device: free[share.device] * _USABLE for share in shares}
    first, last = shares[0].device, shares[-1].device
    room[first] -= footprint.embedding
    room[last] -= 0 if footprint.tied and first == last else footprint.head
    planned = context or min(_PLANNED_CONTEXT, footprint.longest)
    costs = [cost.fixed + cost.per_token * planned for cost in footprint.layers]
    bounds = pairwise(accumulate(_counts(shares, costs, room), initial=0))
    stages = [(share.device, range(*pair)) for share, pair in zip(shares, bounds, strict=True)]

    contexts = []
    for device, left in room.items():
        held = [footprint.layers[n] for home, layers in stages if home == device for n in layers]
        left -= sum(cost.fixed for cost in held)
        per_token = max(1, sum(cost.per_token for cost in held))
        least = context or min(_CONTEXT_STEP, footprint.longest)
        if (short := least * per_token - left) > 0:
            needed, found = gibibytes(free[device] + short / _USABLE), gibibytes(free[device])
            raise OutOfMemoryError(
                f"the model does not fit: with a context of {least} it needs {needed} on "
                f"{device}, which has {found} free; {ADVICE}"
            )
        fitting = int(left * _DEFAULT_SHARE / per_token) // _CONTEXT_STEP * _CONTEXT_STEP
        contexts.append(max(fitting, least))
    return Placement(stages, context or min(footprint.longest, *contexts))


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
