import pytest
import torch

from test_support.backends import CPU_NAMES, NAMES, back_end


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=NAMES)
def kernels(request):
    return back_end(request.param)


@pytest.fixture(params=CPU_NAMES)
def cpu(request):
    return back_end(request.param)
