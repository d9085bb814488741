"""The group of ranks that share a machine and run the C++ kernels."""

import contextlib
import os
import tempfile

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.model.shard import Shard
from engine.ranks.peers import Peers
from kernels.cores import usable_cores
from kernels.cpu import CpuKernels
from kernels.cpu.board import Board, board_bytes

_SPIN_SECONDS = 300e-6  # ranks with a core each arrive closer together than this, and waking one takes long
_MEMORY_FOLDER = "/dev/shm"


class SharedMemoryGroup:
    """`engine.model.shard.Group`, for rows of up to `widest` floats."""

    capturable = True
    link = "shared memory"

    def __init__(self, peers: Peers, kernels: CpuKernels, widest: int, deadline_seconds: float) -> None:
        self.shard = Shard(peers.rank, peers.size)
        self._kernels = kernels
        spin = _SPIN_SECONDS if peers.size <= usable_cores() else 0.0  # or it would keep the awaited rank waiting
        self._board = Board(_share(peers, board_bytes(widest)), peers.rank, peers.size, spin, deadline_seconds)

    def add_up(self, partial: Tensor, total: Tensor) -> None:
        self._kernels.add_up(self._board, partial, total)

    def gather(self, part: Tensor, whole: Tensor) -> None:
        self._kernels.gather(self._board, part, whole, self.shard.part(whole.shape[1]).start)


def _share(peers: Peers, nbytes: int) -> Tensor:
    """Zeros that every rank maps. Their file has a name only until then, so that a later crash leaves none behind."""
    folder = _MEMORY_FOLDER if os.path.isdir(_MEMORY_FOLDER) else None
    try:
        with contextlib.ExitStack() as stack:
            name = ""
            if peers.rank == 0:
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="forerun-", dir=folder))
                file.write(bytes(nbytes))  # a full disk is an error now, rather than a SIGBUS later
                file.flush()
                name = file.name
            name = peers.exchange(name)[0]
            memory = torch.from_file(name, shared=True, size=os.path.getsize(name), dtype=torch.uint8)
            peers.exchange(None)
    except OSError as error:
        raise StartupError(f"The ranks at {peers.host} cannot share memory: {error}.") from error
    return memory
