"""The memory on which the ranks of one machine meet; csrc/shm_buffer.h says how."""

from typing import NamedTuple

import torch
from torch import Tensor

from forerun_kernels.cpu.arguments import address

_HEADER_BYTES = 256
_SIDE_FLOATS = 1 << 18  # larger messages take several rounds


def shm_bytes(widest: int) -> int:
    """For rows of up to `widest` floats: those of all ranks side by side, in a sum."""
    return _HEADER_BYTES + 2 * 4 * max(_SIDE_FLOATS, widest)


class ShmBuffer(NamedTuple):
    memory: Tensor  # uint8 [shm_bytes], mapped by every rank and zero at first
    rank: int
    size: int
    spin_seconds: float  # before a waiting rank sleeps
    deadline_seconds: float

    def fields(self) -> tuple[float, ...]:
        nbytes = len(self.memory)
        if nbytes < shm_bytes(0) or not 0 <= self.rank < self.size:
            raise ValueError(f"rank {self.rank} of {self.size} cannot use a shared buffer of {nbytes} bytes")
        return address("the shared buffer", self.memory, torch.uint8, nbytes), nbytes, *self[1:]
