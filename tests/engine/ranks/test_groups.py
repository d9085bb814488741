"""The collectives against plain torch, with threads as ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine.ranks.distributed import DistributedGroup
from engine.ranks.peers import Peers, Reception, join
from engine.ranks.shared import SharedMemoryGroup
from forerun_kernels.cpu import CpuKernels
from test_support.ranks import LOOPBACK

WIDTH = 1001
GROUPS = {
    "shared memory": lambda peers: SharedMemoryGroup(peers, CpuKernels(1), WIDTH * peers.size, 60),
    "gloo": lambda peers: DistributedGroup(peers, "gloo", 60),
}


@pytest.mark.parametrize("link", GROUPS)
@pytest.mark.parametrize(("size", "rows"), [(2, 1), (3, 700), (4, 5)])
def test_sums_are_in_rank_order_on_every_rank_and_slices_join_on_rank_0(link, size, rows):
    """700 rows take several rounds in the shared buffer."""
    start, logits, *partials = torch.randn(size + 2, rows, WIDTH, generator=torch.Generator().manual_seed(0))
    reception = Reception(LOOPBACK, size, 60)

    def run(rank):
        peers = join(reception.invitation, rank, LOOPBACK) if rank else reception.admit()
        group, total, whole = GROUPS[link](peers), start.clone(), torch.empty(rows, WIDTH)
        own = group.shard.part(WIDTH)
        group.add_up(partials[rank], total)
        group.gather(logits[:, own.start : own.stop].contiguous(), whole)
        peers.exchange(None)
        return total, whole

    with ThreadPoolExecutor(size) as pool:
        totals, wholes = zip(*pool.map(run, range(size)), strict=True)
    assert all(torch.equal(total, sum(partials, start)) for total in totals)
    assert torch.equal(wholes[0], logits)


def test_shared_memory_is_never_in_a_folder_where_a_killed_rank_would_leave_it():
    links = []

    class Watched(Peers):
        def exchange(self, value):
            if value:
                links.append(os.stat(value[0]).st_nlink)
            return [value]

    GROUPS["shared memory"](Watched())
    assert links == [0]
