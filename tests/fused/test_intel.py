"""The same launches as in test_compile.py, through Intel's own Triton, to SPIR-V."""

from types import SimpleNamespace

import pytest
import torch

from strata.models.pytorch import specimens
from strata.models.pytorch.platform import Target
from tests.fused import test_compile

pytestmark = pytest.mark.triton

# Shared local memory, and the sizes of a sub-group, of which the least is the matrix unit's.
CARDS = {"a770": (65_536, [8, 16, 32]), "b580": (131_072, [16, 32])}


@pytest.mark.parametrize("card", CARDS)
def test_kernels_fit_the_card(card, monkeypatch):
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    if "intel" not in backends:
        pytest.skip("this is not Intel's Triton")
    limit, sub_groups = CARDS[card]
    features = {
        "sub_group_sizes": sub_groups,
        "max_work_group_size": 1024,
        "max_num_sub_groups": 1024 // min(sub_groups),
        "has_subgroup_matrix_multiply_accumulate": True,
        "has_subgroup_2d_block_io": card == "b580",
        "has_bfloat16_conversions": card == "b580",
    }

    # It would build a module against oneAPI, only to learn the card's name.
    nameless = SimpleNamespace(parse_device_arch=lambda number: "")
    names = backends["intel"].compiler.__init__.__globals__
    monkeypatch.setitem(names, "compile_module_from_src", lambda *_: nameless)
    monkeypatch.setitem(test_compile.CARDS, card, (Target("xpu", "xe", limit), 32, torch.bfloat16))
    arc = test_compile.AbsentCard(card)
    arc.get_current_target = lambda: GPUTarget("xpu", features, 32)
    monkeypatch.setattr(driver, "active", arc)  # in Triton 3.3, not yet a view of `_active`
    monkeypatch.setattr(driver, "_active", arc, raising=False)
    # PyPI has only 3.3, whose constants cannot do what `unpack` asks of them.
    floats = {name: each for name, each in specimens.SPECIMENS.items() if "4 bits" not in name}
    monkeypatch.setattr(specimens, "SPECIMENS", floats)
    test_compile.test_kernels_fit_the_card(card)
