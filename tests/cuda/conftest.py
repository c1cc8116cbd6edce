import pytest
from card import Card

pytest.register_assert_rewrite("support")


@pytest.fixture
def card(tmp_path_factory):
    # The folder holds a socket, so its path must be short.
    return Card.create(tmp_path_factory.mktemp("card"))
