"""`--backend a,b` chooses the backends that tests run on, and `--examples` how long they search."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from strata.kernels.backends import open_backend

_TEST_BACKENDS = Path(__file__).parent / "backends" / "plugin"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        default="numpy,opencl" if find_spec("pyopencl") else "numpy",
        help="Backends to test, with commas between. One that is missing fails.",
    )
    parser.addoption(
        "--examples", type=int, default=60, help="Cases for each build of the kernels."
    )
    parser.addoption("--max-vocab", type=int, default=151936, help="The widest of those cases.")


def pytest_configure(config):
    if any("-on-" in name for name in _backends(config)):
        # These are found as a stranger's package would be, by subprocesses too.
        sys.path.append(str(_TEST_BACKENDS))
        paths = [os.environ.get("PYTHONPATH"), str(config.rootpath), str(_TEST_BACKENDS)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config), indirect=True, scope="session")


@pytest.fixture(scope="session")
def backend(request):
    """The name of a backend that opens."""
    return open_backend(request.param).name


def _backends(config):
    return config.getoption("--backend").split(",")
