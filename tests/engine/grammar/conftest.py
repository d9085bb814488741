import pytest

from tests.support.grammars import Playground


@pytest.fixture(scope="session")
def playground():
    return Playground()
