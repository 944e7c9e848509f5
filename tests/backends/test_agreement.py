"""Every backend says exactly what NumPy says, in any layout and under any launch shape."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from strata.kernels.backends import REFERENCE, Backend, open_backend
from strata.kernels.program import Shape
from strata.kernels.window import Window
from strata.sampling import Sampling
from strata.tools.conformance import inputs
from strata.tools.conformance.case import Case, Layout, lay_out, run, run_on
from strata.tools.conformance.inputs import Dice
from tests.backends.fences import Fenced
from tests.backends.pickers import TWO_TEAMS, picker_for
from tests.backends.strategies import cases

# Each line is one build of the kernels, so `-k` can spare a slow compiler some of them.
BUILDS = {
    "float32": ("float32", True, False, None),
    "float16": ("float16", True, False, None),
    "bfloat16": ("bfloat16", True, False, None),
    "unguarded": ("float32", False, False, None),
    "dense32": ("float32", True, True, None),
    "dense16": ("bfloat16", True, True, None),
    "one_team": ("float32", True, False, Shape(32, 32, 3)),
    "few_teams": ("float16", True, True, Shape(128, 64, 1)),
}


@pytest.mark.parametrize("build", BUILDS)
def test_agrees_with_the_reference(backend, build, pytestconfig):
    dtype, guard, dense, shape = BUILDS[build]
    examples, max_vocab = map(pytestconfig.getoption, ("--examples", "--max-vocab"))

    @settings(max_examples=examples if backend != REFERENCE else examples // 4)
    @given(cases(dtype, guard, dense, max_vocab))
    def agrees(case):
        _assert_agreement(case, backend, shape)

    with np.printoptions(threshold=16):
        agrees()


@pytest.mark.parametrize("shape", [None, TWO_TEAMS], ids=["own_shape", "two_teams"])
@pytest.mark.parametrize("profile", inputs.PROFILES)
def test_a_large_k_keeps_the_same_tokens(backend, profile, shape, pytestconfig):
    """The export shows each kept token, so a cut that is off by one fails."""
    dice = Dice(3)
    for _ in range(pytestconfig.getoption("--examples") // 10):
        vocab = min(dice.choose((4099, 20_001, 151_936)), pytestconfig.getoption("--max-vocab"))
        sampling = Sampling(
            temperature=dice.choose((0.3, 1.0, 5.0, 1e30)),
            top_k=dice.choose((None, 300, 1100, dice.number(vocab), vocab - 1)),
            top_p=dice.choose((None, 0.5, 0.95, 0.999)),
            min_p=dice.choose((None, 0.3, 1e-4)),
            seed=dice.number(2**32),
        )
        mask = inputs.mask(dice, 1, vocab) if dice.one_in(4) else None
        case = Case(
            bits=inputs.logit_bits(dice, profile, "float32", vocab)[None],
            dtype="float32",
            windows=[Window(sampling=sampling, position=0, mask=mask)],
            layout=Layout(offset=1),
            export=True,
        )
        _assert_agreement(case, backend, shape)


def _assert_agreement(case, backend, shape):
    expected = run(replace(case, layout=Layout()), open_backend(REFERENCE))
    if backend == REFERENCE:
        assert run(case, open_backend(backend)) == expected
    else:
        assert _run_between_fences(case, backend, shape) == [expected, expected]


def _run_between_fences(case, backend, shape):
    """Twice, since a launch must leave its buffers fit for the next."""
    device = Fenced(open_backend(backend).device)
    picker, logits = picker_for(case, Backend(backend, device), shape), lay_out(case, device)
    before = _bytes_of(logits, device)
    outcomes = [run_on(case, picker, logits) for _ in range(2)]
    assert _bytes_of(logits, device) == before
    assert device.breaches() == []
    return outcomes


def _bytes_of(logits, device):
    source = logits.source
    return (source if isinstance(source, np.ndarray) else device.read(source, None)).tobytes()
