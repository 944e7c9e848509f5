import numpy as np
import pytest

from strata.kernels import recipe
from strata.kernels.philox import philox, random_fractions

ONES = 0xFFFFFFFF


@pytest.mark.parametrize(
    ("counter", "key", "output"),
    [  # Random123's known answers
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([ONES] * 4, [ONES] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox(counter, key, output):
    assert " ".join(f"{word:08x}" for word in philox(counter, key)) == output


def test_random_numbers_do_not_depend_on_the_batch():
    seeds, positions, draws = np.random.default_rng(0).integers(0, 2**64, (3, 40), np.uint64)
    many = random_fractions(seeds, positions, draws % 4, 2)
    few = random_fractions(seeds[:3], positions[:3], draws[:3] % 4, 2)
    assert np.array_equal(np.array(many)[:, :3], few)


def test_odds_are_close_to_a_power_of_two_and_never_above_one():
    exponents = np.linspace(-60, 0, 1_000_001, dtype=np.float32)
    odds = recipe.odds(exponents, np.float32(0), np.float32(1))
    assert abs(odds / np.exp2(exponents.astype(np.float64)) - 1).max() < 3.1e-6
    assert odds.max() == odds[-1] == 1


def test_multiply_high():
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 500), np.uint64)
    a[0] = b[0] = 2**64 - 1
    exact = [x * y >> 64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert recipe.multiply_high(a, b).tolist() == exact
