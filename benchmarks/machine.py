"""The processor that a benchmark ran on."""

import os
from pathlib import Path

from forerun_kernels.cpu import CpuKernels

STREAMED_MEBIBYTES = 512  # far beyond any cache


def cores() -> int:
    return len(os.sched_getaffinity(0))


def has_avx512_bf16() -> bool:
    return "avx512_bf16" in _cpu_info("flags").split()


def describe() -> str:
    extensions = [name for name in ("avx2", "avx512_bf16", "avx512_vnni") if name in _cpu_info("flags").split()]
    name = f"{_cpu_info('model name')} (family {_cpu_info('cpu family')}, model {_cpu_info('model')})"
    return ", ".join([name, f"{cores()} cores", *extensions])


def read_bandwidth() -> float:
    """Bytes a second that all cores can read from memory just now: the best of nine passes."""
    return CpuKernels().read_bandwidth(STREAMED_MEBIBYTES)


def _cpu_info(key: str) -> str:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in fields if name.strip() == key), "unknown")
