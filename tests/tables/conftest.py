"""One server, and the commands as a user runs them against it."""

from functools import partial

import pytest
from support import EMBEDDING, TEAM, gavel, serving


@pytest.fixture(scope="session")
def server():
    with serving(EMBEDDING) as client:
        yield client


@pytest.fixture
def run(server, tmp_path):
    """Runs a command with the question `team`."""
    return partial(gavel, server, questions=TEAM, folder=tmp_path)
