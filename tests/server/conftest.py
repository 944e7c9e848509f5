import pytest

from tests.support.served import Served


@pytest.fixture(scope="session")
def server():
    """The puppet behind a Hermes-style template, with drafts on. No test may harm it."""
    flags = ("--slots=4", "--max-body-mib=1")
    with Served(*flags, template="hermes", env={"KEEP_ALIVE": "0.2"}) as served:
        yield served
