"""The group of ranks anywhere, on torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.model.shard import Shard
from engine.ranks.peers import Peers, listen


class DistributedGroup:
    """`engine.model.shard.Group`. It only ever gathers: the order of a library's sum varies with the message's size."""

    def __init__(self, peers: Peers, collectives: str, deadline_seconds: float) -> None:
        self.shard = Shard(peers.rank, peers.size)
        self.capturable = collectives == "NCCL"
        deadline = timedelta(seconds=deadline_seconds)
        self.link, connect = collectives, {"NCCL": _nccl, "gloo": _gloo}[collectives]
        self._backend = connect(peers, _store(peers, deadline), deadline)

    def add_up(self, partial: Tensor, total: Tensor) -> None:
        for each in self._from_all(partial):
            total += each

    def gather(self, part: Tensor, whole: Tensor) -> None:
        columns = [peer.part(whole.shape[1]) for peer in self.shard.peers]
        padded = torch.nn.functional.pad(part, (0, max(map(len, columns)) - part.shape[1]))
        for own, each in zip(columns, self._from_all(padded), strict=True):
            whole[:, own.start : own.stop] = each[:, : len(own)]

    def _from_all(self, own: Tensor) -> Tensor:
        """Into one tensor, since a list of them would be filled by a copy for each."""
        parts = own.new_empty(self.shard.size, *own.shape)
        self._backend._allgather_base(parts.flatten(), own.flatten()).wait()
        return parts


def _store(peers: Peers, deadline: timedelta) -> dist.Store:
    """Left to itself, the store would listen on every address."""
    listener = listen(peers.host) if peers.rank == 0 else None
    host, port = peers.exchange((peers.host, listener.getsockname()[1] if listener else 0))[0]
    descriptor = listener.detach() if listener else None
    return dist.TCPStore(host, port, peers.size, peers.rank == 0, deadline, master_listen_fd=descriptor)


def _gloo(peers: Peers, store: dist.Store, deadline: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = deadline
    options._devices = [gloo.create_device(hostname=peers.host)]  # or it would take whatever the host's name means
    return gloo(store, peers.rank, peers.size, options)


def _nccl(peers: Peers, store: dist.Store, deadline: timedelta) -> Any:
    """Past the deadline, its watchdog ends the process. It does not watch a graph's collectives: the scheduler does."""
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # NVLink's multicast is known for hangs and wrong results
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = deadline
    return dist.ProcessGroupNCCL(store, peers.rank, peers.size, options)
