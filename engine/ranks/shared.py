"""The group of ranks that share a machine and run the C++ kernels."""

import contextlib
import os

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.model.shard import Shard
from engine.ranks.peers import Peers
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.cpu.shm_buffer import ShmBuffer, shm_bytes
from forerun_kernels.host import usable_cores

_SPIN_SECONDS = 300e-6  # ranks with a core each arrive closer together than this, and waking one takes long


class SharedMemoryGroup:
    """`engine.model.shard.Group`, for rows of up to `widest` floats."""

    capturable = True
    link = "shared memory"

    def __init__(self, peers: Peers, kernels: CpuKernels, widest: int, deadline_seconds: float) -> None:
        self.shard = Shard(peers.rank, peers.size)
        self._kernels = kernels
        spin = _SPIN_SECONDS if peers.size <= usable_cores() else 0.0  # or it would keep the awaited rank waiting
        self._shm = ShmBuffer(_share(peers, shm_bytes(widest)), peers.rank, peers.size, spin, deadline_seconds)

    def add_up(self, partial: Tensor, total: Tensor) -> None:
        self._kernels.add_up(self._shm, partial, total)

    def gather(self, part: Tensor, whole: Tensor) -> None:
        self._kernels.gather(self._shm, part, whole, self.shard.part(whole.shape[1]).start)


def _share(peers: Peers, nbytes: int) -> Tensor:
    """Zeros that every rank maps."""
    try:
        with contextlib.ExitStack() as stack:
            offer = None
            if peers.rank == 0:
                # It is in no folder, so that even a killed rank leaves no file behind.
                file = stack.enter_context(open(os.memfd_create("forerun"), "wb"))
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                file.write(bytes(nbytes))  # a lack of memory is an error now, rather than a SIGBUS later
                file.flush()
                offer = path, os.stat(path)
            path, status = next(filter(None, peers.exchange(offer)))
            if not os.path.samestat(os.stat(path), status):  # in another container, the path leads elsewhere
                raise OSError(f"{path} is not the file of rank 0")
            memory = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8)
            peers.exchange(None)
    except OSError as error:
        raise StartupError(f"The ranks at {peers.host} cannot share memory: {error}.") from error
    return memory
