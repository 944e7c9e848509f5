"""What the kernels' launches share: a start beside the kernel before, and a chunk's tiles.

From sm_90 on, NVIDIA's cards can start a kernel while the last one runs (programmatic dependent
launch). A window is hundreds of short kernels, and this hides the gaps between them.
"""

# mypy: allow-untyped-decorators

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.models.pytorch import platform
from strata.models.pytorch.batch import Batch, Segment

HOPPER = 90


def cdiv(count: int, size: int) -> int:
    """Triton's own two take microseconds, and the host's time is what bounds a short chunk."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@cache
def is_hopper_or_later(target: platform.Target) -> bool:
    """The interpreter has none of their instructions."""
    is_new = target.backend == "cuda" and int(target.arch) >= HOPPER
    return is_new and not triton.knobs.runtime.interpret


def is_radeon(target: platform.Target) -> bool:
    """They have few registers a thread, and spill what does not fit them."""
    return str(target.arch).startswith("gfx1")


def chaining(like: Tensor, starts_early: bool = True) -> dict[str, Any]:
    """Keywords for a kernel that calls `take_turn`."""
    if is_hopper_or_later(platform.target(like.device)):
        return {"chained": True, "launch_pdl": starts_early}
    return {"chained": False}


@triton.jit
def take_turn(
    chained: tl.constexpr, is_brief: tl.constexpr = False, yields: tl.tensor = True
) -> None:
    """Wait for the kernel before, and let the next one start. Every program must.

    Before this it may read only what no kernel of the pass writes: weights, columns and tables.
    A brief kernel lets the next start at once, so that a matmul has longer to fetch its weights.
    Unless a program `yields`, the next kernel starts only when it ends.
    """
    if chained:
        if is_brief:
            _control("launch_dependents")
        _control("wait")
        if not is_brief:  # noqa: SIM102 (this one is decided at compile time)
            if yields:
                _control("launch_dependents")


@triton.jit
def _control(action: tl.constexpr) -> None:
    """Triton has functions for it, but Intel's refuses a kernel that so much as names them."""
    code: tl.constexpr = "griddepcontrol." + action + "; // $0"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


def tile_starts(batch: Batch, segment: Segment, tokens: int | None) -> Tensor:
    """The first token of each tile of a segment's feeds, last first, since those take longest.

    With no size, a tile is a whole feed. Only for chunks, which no graph holds.
    """
    if (key := ("tile starts", segment, tokens)) not in batch.shared:
        ends = np.cumsum([0, *(len(span.feed.tokens) for span in batch.spans)])
        ends = ends[(ends >= segment.first) & (ends <= segment.first + segment.tokens)]
        runs = [np.arange(a, b, tokens or b - a) for a, b in pairwise(ends)]
        starts = torch.from_numpy(np.concatenate(runs)[::-1].astype(np.int32))
        device = batch.columns.token.device
        starts = starts if device.type == "cpu" else starts.pin_memory()
        batch.shared[key] = starts.to(device, non_blocking=True)
    found: Tensor = batch.shared[key]
    return found
