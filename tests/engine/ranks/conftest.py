import contextlib

import pytest

from test_support.ranks import RankedRig


@pytest.fixture
def ranked(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(RankedRig(tmp_path, *args, **options)))
