"""The platform of back ends that compute on an NVIDIA GPU."""

import gc
from collections.abc import Callable

import torch

from forerun_kernels.protocol import MemoryUsage


class CudaPlatform:
    """`forerun_kernels.protocol.Platform`, for the current device."""

    buckets: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)  # each takes a CUDA graph
    spare_blocks = 1
    collectives = "NCCL"

    @property
    def memory_profiler(self) -> "CudaPlatform":
        return self

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def free_bytes(self) -> int:
        _release()
        return torch.cuda.mem_get_info()[0]

    def measure(self, available: int, rehearse: Callable[[], object]) -> MemoryUsage:
        _release()
        torch.cuda.reset_peak_memory_stats()
        kept = rehearse()
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        returned = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        del kept
        _release()
        return MemoryUsage(total, available, available - free + returned)

    def current_usage(self) -> MemoryUsage:
        free, total = torch.cuda.mem_get_info()
        taken = torch.cuda.memory_reserved()
        return MemoryUsage(total, free + taken, taken)


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
