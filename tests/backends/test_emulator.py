"""The emulator has to notice the faults that it is there for."""

import numpy as np
import pytest

from strata.errors import BackendError
from tests.support.emulator import hip32, hip64

pytestmark = pytest.mark.slow

_SOURCE = """
#define TEAM_SIZE 32
KERNEL(64) void divergent(u32 *out) { if (THREAD < 40) BARRIER(); }
KERNEL(64) void lonely(u32 *out) { if (THREAD % 2) out[THREAD] = SHUFFLE_XOR(THREAD, 1); }
KERNEL(64) void overrun(u32 *out) { SHARED u32 list[63]; list[THREAD] = 1; out[0] = list[0]; }
KERNEL(64) void racing(u32 *out) { SHARED u32 one; if (THREAD == 0) one = 1; out[THREAD] = one; }
KERNEL(64) void widthless(u32 *out) { out[THREAD] = __shfl_up(THREAD, 1); }
"""


def launch(device, name):
    (kernel,) = device.compile(device.prelude + _SOURCE, [name])
    out = device.allocate(64 * 4)
    device.launch(kernel, (1, 1), 64, [out], None)
    return device.read(out, None).view(np.uint32).tolist()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("divergent", "not every thread"),
        ("lonely", "lane that is elsewhere"),
        ("overrun", "bounds"),
    ],
)
def test_a_fault_is_reported(name, fault):
    with pytest.raises(BackendError, match=fault):
        launch(hip64, name)


def test_a_missing_barrier_shows_in_one_of_the_orders():
    assert {launch(hip64, "racing")[-1] for _ in range(4)} == {1, 0xA5A5A5A5}


def test_a_shuffle_with_no_width_differs_between_wavefronts():
    assert (launch(hip32, "widthless")[32], launch(hip64, "widthless")[32]) == (32, 31)
