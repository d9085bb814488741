import pytest

from test_support.grammars import Playground


@pytest.fixture(scope="session")
def playground():
    return Playground()
