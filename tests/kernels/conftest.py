import pytest

from strata import Sampler


@pytest.fixture
def sampler(backend):
    return Sampler(backend, nan_guard=True)
