"""Which layers go where, and how long a context fits, on devices of made-up sizes."""

import pytest
import torch

from strata.errors import OutOfMemoryError
from strata.models.pytorch.devices import Share
from strata.models.pytorch.placement import Cost, Footprint, place

GIB = 2**30
CPU, FIRST, SECOND = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
# 30 layers of 1 GiB, each with 1 GiB of state at 2^18 tokens.
MODEL = Footprint(embedding=GIB, layers=[Cost(GIB, 4096)] * 30, head=GIB, tied=False, longest=32768)


def placed(shares, free, context=None):
    return place(MODEL, shares, context, {device: size * GIB for device, size in free.items()})


def counts(shares, free):
    stages = placed(shares, free).stages
    assert [number for _, layers in stages for number in layers] == list(range(30))
    return [len(layers) for _, layers in stages]


def test_cards_get_layers_by_their_free_memory():
    assert counts([Share(FIRST), Share(SECOND)], {FIRST: 41, SECOND: 21}) == [20, 10]


def test_two_stages_on_one_card_get_half_each():
    assert counts([Share(FIRST), Share(FIRST)], {FIRST: 80}) == [15, 15]


def test_the_cpu_gets_only_what_the_card_cannot_hold():
    assert counts([Share(FIRST), Share(CPU)], {FIRST: 12, CPU: 500}) == [9, 21]
    assert counts([Share(CPU), Share(FIRST)], {FIRST: 80, CPU: 500}) == [1, 29]


def test_a_given_count_holds():
    shares = [Share(FIRST, 3), Share(SECOND), Share(CPU, 2)]
    assert counts(shares, {FIRST: 80, SECOND: 80, CPU: 80}) == [3, 25, 2]


def test_a_split_that_does_not_fit_names_the_device():
    with pytest.raises(OutOfMemoryError, match=r"needs 23\.4 GiB on cuda:1, which has 12\.0 GiB"):
        placed([Share(FIRST), Share(SECOND, 20)], {FIRST: 80, SECOND: 12})


def test_the_default_context_takes_half_of_what_is_left_and_a_given_one_may_take_all():
    assert placed([Share(FIRST)], {FIRST: 80}).context == MODEL.longest
    assert placed([Share(FIRST)], {FIRST: 40}).context == 17408  # 2 GiB of the 4 that are left
    assert placed([Share(FIRST)], {FIRST: 40}, 32768).context == 32768
    with pytest.raises(OutOfMemoryError, match="with a context of 32768"):
        placed([Share(FIRST)], {FIRST: 38}, 32768)
