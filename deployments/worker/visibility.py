"""Which GPUs a rank sees."""

import os
from collections.abc import MutableMapping

from engine.ranks.peers import Peers

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def reveal_neighbours(peers: Peers, environment: MutableMapping[str, str] = os.environ) -> None:
    """Ray shows a rank only its own GPU, but NCCL copies directly only to the GPUs that it sees.

    A rank's own stays the first, which is the one that it computes on. Every rank calls this, before CUDA starts.
    """
    own = environment.get(_VISIBLE, "")
    neighbours = [gpus for host, gpus in peers.exchange((peers.host, own)) if host == peers.host]
    if own:
        environment[_VISIBLE] = ",".join(dict.fromkeys(",".join(filter(None, [own, *neighbours])).split(",")))
