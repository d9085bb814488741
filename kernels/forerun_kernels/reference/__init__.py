"""The back end that defines the others: slow, plain and batch-invariant."""

from forerun_kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
