import pytest

from test_support.engine import Rig


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("rig"))
