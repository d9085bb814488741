"""The platform of back ends that compute on an NVIDIA GPU."""

import gc
from collections.abc import Callable

import torch

from forerun_kernels.protocol import KernelsUnavailable, MemoryUsage

_OLDEST_CAPABILITY = 8, 0
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


class CudaPlatform:
    """`forerun_kernels.protocol.Platform`, for the current device."""

    buckets: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)
    pass_rows = 2048
    asynchronous = True
    spare_blocks = 1
    collectives = "NCCL"
    captures_torch = True
    needs_self_test = True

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


def current_gpu() -> torch.device:
    """Raises `KernelsUnavailable`, naming what is in the way."""
    if (cuda := torch.version.cuda) is None:
        raise KernelsUnavailable(
            f"The Triton kernels need an NVIDIA GPU, and torch {torch.__version__} is built without CUDA; "
            "install a CUDA build of torch on a machine with one, or use --kernels cpu."
        )
    try:
        capability = torch.cuda.get_device_capability()
    except RuntimeError as error:
        driver = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
        need = f"NVIDIA's driver {driver} or later" if driver else "a driver of NVIDIA's that is as new"
        raise KernelsUnavailable(
            f"The Triton kernels need an NVIDIA GPU, and torch cannot use one: {str(error).partition('. ')[0]}. "
            f"torch {torch.__version__} is built for CUDA {cuda}, which needs {need}. If nvidia-smi shows an older "
            "one, update it or install a torch for the CUDA version that it names. Or use --kernels cpu."
        ) from error
    if capability < _OLDEST_CAPABILITY:
        raise KernelsUnavailable(
            f"The Triton kernels need compute capability 8.0 or later, and the {torch.cuda.get_device_name()} "
            f"has {capability[0]}.{capability[1]}; use --kernels cpu."
        )
    return torch.device("cuda", torch.cuda.current_device())


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
