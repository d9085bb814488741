"""The C++ back end. The kernels are in `csrc/`, and docs/kernels.md explains them."""

from forerun_kernels.cpu.backend import CpuKernels
from forerun_kernels.cpu.extension import instruction_sets

__all__ = ["CpuKernels", "instruction_sets"]
