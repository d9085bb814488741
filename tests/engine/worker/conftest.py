import pytest
import torch

from forerun_kernels.cpu import CpuKernels
from forerun_kernels.cuda import CudaPlatform

GIB = 1 << 30


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The CPU's kernels behind the GPU's start-up: 100 MiB stay taken, and 20 more were at the peak."""
    free = iter([GIB])
    readings = {
        "mem_get_info": lambda: (next(free, GIB - (100 << 20)), GIB),
        "max_memory_reserved": lambda: 90 << 20,
        "memory_reserved": lambda: 70 << 20,
        "reset_peak_memory_stats": lambda: None,
        "synchronize": lambda: None,
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)
    monkeypatch.setattr(CpuKernels, "platform", CudaPlatform())
