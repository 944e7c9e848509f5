import importlib
import pkgutil

import pytest


@pytest.fixture(scope="session")
def unreached():
    """Given the names of launched kernels: the Triton functions that none of them is or calls."""
    from triton.runtime import KernelInterface

    from strata.models import pytorch

    functions = {
        value.fn
        for module in pkgutil.walk_packages(pytorch.__path__, f"{pytorch.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, KernelInterface) and value.fn.__module__ == module.name
    }

    def unreached(launched):
        left, names = set(functions), set(launched)
        while reached := {each for each in left if each.__name__ in names}:
            left -= reached
            names = {name for each in reached for name in each.__code__.co_names}
        return sorted(each.__name__ for each in left)

    return unreached


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """The CPU would keep its weights in a library's layout, and its modules' own sums."""
    monkeypatch.setattr("strata.models.pytorch.linear._can_pack", lambda: False)
    monkeypatch.setattr("strata.models.pytorch.swaps.sums._LEFT_ALONE", None)
