"""Every launch that real-shaped layers make is compiled for cards that are not here.

Triton is given a driver that only names a card. So it specialises and compiles each launch as it
would there, and a new kernel needs no entry: only a specimen that reaches it.
"""

import functools
import re

import pytest
import torch

from strata.models.pytorch import platform, specimens, trial
from strata.models.pytorch.linear import Linear
from strata.models.pytorch.platform import Target
from strata.models.pytorch.quant import samples

pytestmark = pytest.mark.triton

# With the lanes of a warp, and the 16-bit type that a model gets there.
CARDS = {
    "sm_75": (Target("cuda", 75, 65_536), 32, torch.float16),
    "sm_86": (Target("cuda", 86, 101_376), 32, torch.bfloat16),
    "sm_89": (Target("cuda", 89, 101_376), 32, torch.bfloat16),
    "sm_90": (Target("cuda", 90, 232_448), 32, torch.bfloat16),
    "sm_120": (Target("cuda", 120, 101_376), 32, torch.bfloat16),
    "gfx1100": (Target("hip", "gfx1100", 65_536), 32, torch.bfloat16),
    "gfx1201": (Target("hip", "gfx1201", 65_536), 32, torch.bfloat16),
    "gfx942": (Target("hip", "gfx942", 65_536), 64, torch.bfloat16),
}
MOST_SPILLS = 32  # registers; AMD's compiler reports them
# Attention over 512 lanes, or 256 of 8 bits, is too much for some cards. See docs/models.md.
WIDE, WIDE_SPILLS = {"Gemma 4", "GLM-4.7", "Qwen3.5, int8"}, {"gfx1100": 256, "gfx1201": 256}
UNFIT = {"sm_75": {("GLM-4.7", "_attend_part")}}


class AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, name):
        from triton.backends.compiler import GPUTarget

        target, lanes, _ = CARDS[name]
        self.get_current_target = lambda: GPUTarget(target.backend, target.arch, lanes)
        self.get_current_device = lambda: name  # the key of Triton's caches
        self.get_current_stream = lambda device: 0


@functools.cache
def calls_at(dtype):
    """The operators' arguments, which do not depend on the card."""
    calls = {}
    for name in specimens.SPECIMENS:
        runner = specimens.build(name, torch.device("cpu"), dtype)
        with torch.inference_mode():
            calls[name] = trial.record(runner, runner.parts[0])
    return calls


def compiled(card, calls):
    """The kernels that some calls launch. Each is an operator's name and its arguments."""
    import triton

    from strata.models.pytorch.ops import fused

    kernels, run = set(), triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernels.add(run(self, *arguments, **options | {"warmup": True}))

    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(triton.runtime.driver, "_active", AbsentCard(card))
        patch.setattr(triton.JITFunction, "run", compile_only)
        patch.setattr(platform, "target", lambda device: CARDS[card][0])
        for name, arguments in calls:
            getattr(fused, name)(*arguments)
    return kernels


@functools.cache
def compiled_for(card):
    return {
        (specimen, kernel)
        for specimen, calls in calls_at(CARDS[card][2]).items()
        for kernel in compiled(card, [(name, each) for name in calls for each in calls[name]])
    }


def spills_of(kernel):
    return sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", kernel.asm.get("amdgcn", ""))))


@pytest.mark.parametrize("card", CARDS)
def test_kernels_fit_the_card(card):
    unfit, spilling = set(), set()
    assert compiled_for(card)
    for specimen, kernel in compiled_for(card):
        shared, spills = kernel.metadata.shared, spills_of(kernel)
        print(f"{card} {specimen} {kernel.name}: {shared} bytes shared, {spills} spills")
        is_wide = specimen in WIDE and kernel.name == "_attend_part"
        if shared > CARDS[card][0].shared_bytes:
            unfit.add((specimen, kernel.name))
        if spills > (WIDE_SPILLS.get(card, MOST_SPILLS) if is_wide else MOST_SPILLS):
            spilling.add((specimen, kernel.name, spills))
    assert unfit <= UNFIT.get(card, set())
    assert not spilling


@pytest.mark.parametrize("card", CARDS)
def test_every_layout_fits_the_card(card):
    """In a window's tile and in a long chunk's."""
    (target, _, dtype), faults = CARDS[card], []
    for name in samples.FORMATS:
        linear = Linear(samples.seeded(name, (256, 1024), dtype))
        calls = [("project", (torch.zeros(n, 1024, dtype=dtype), linear)) for n in (1, 700)]
        for kernel in compiled(card, calls):
            if kernel.metadata.shared > target.shared_bytes or spills_of(kernel) > MOST_SPILLS:
                faults.append((name, kernel.metadata.shared, spills_of(kernel)))
    assert faults == []


def test_the_specimens_reach_every_kernel(unreached):
    assert unreached(kernel.name for _, kernel in compiled_for("sm_90")) == []
