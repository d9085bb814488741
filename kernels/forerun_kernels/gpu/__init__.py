"""The back end for NVIDIA GPUs, in Triton. With TRITON_INTERPRET=1 set from the start, it runs on the CPU."""

from forerun_kernels.gpu.backend import TritonKernels

__all__ = ["TritonKernels"]
