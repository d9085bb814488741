"""Copies between the host and the device that never wait for the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy of what `array` holds now, which the caller may overwrite at once.

    Each copy leaves from a pinned buffer of its own, and torch reuses that only after the device has read it.
    """
    source = torch.from_numpy(array)
    staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read after the next `Platform.synchronize`."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)
