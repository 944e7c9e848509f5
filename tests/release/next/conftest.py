"""What is public since c7d89de. A release renames this folder to its commit, and freezes it.

The rules and the tiny model are those of that release's tests: a token's id is its byte.
"""

from pathlib import Path

import pytest

from tests.release.c7d89de.conftest import clean_variables, command, tiny_model  # noqa: F401


@pytest.fixture(scope="session")
def stored():
    return Path(__file__).parent / "fixtures"
