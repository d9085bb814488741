"""Batch-invariant kernels: one protocol and its back ends. Internal."""
