"""Weights are packed once, so the packing must hold for any number of rows and of threads."""

import pytest
import torch

from strata.models.pytorch.linear import Linear


@pytest.mark.parametrize("shape", [(1, 7), (515, 64), (960, 576), (577, 1537)])
@pytest.mark.parametrize(("packing", "running"), [(1, 1), (4, 4), (4, 1), (1, 3)])
@pytest.mark.parametrize("intel", [True, False])
def test_a_product_is_right(shape, packing, running, intel, request, monkeypatch):
    monkeypatch.setattr("strata.models.pytorch.linear._is_intel", lambda: intel)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.manual_seed(0)
    weight, bias = torch.randn(shape), torch.randn(shape[0])
    torch.set_num_threads(packing)
    product = Linear(weight, bias)
    torch.set_num_threads(running)
    for count in 0, 1, 2, 5, 33, 300:
        rows = torch.randn(count, shape[1])
        torch.testing.assert_close(product(rows), rows @ weight.T + bias, atol=1e-3, rtol=0)
