"""Weighs a cached prefix against load."""

import random
from collections.abc import Sequence

from deployments.router.routing.replica_link import ReplicaLink
from engine.config import Config

_SLACK = 8  # requests that cost a step little more than none


def choose(links: Sequence[ReplicaLink], prefix_hashes: dict[int, float], config: Config) -> ReplicaLink:
    """A wholly cached prompt is worth a few more requests on its replica, plus half of what the idlest one holds.

    So a conversation stays where it is, and a prefix that many share spreads, after which each replica has it.
    """
    least = min(link.load for link in links)
    worth = min(_SLACK, config.max_num_seqs) + least / 2
    not_full = [link for link in links if link.load < config.max_num_seqs + config.max_waiting_requests]

    def merit(link: ReplicaLink) -> tuple[float, float]:
        # Chance breaks a tie, or several routers would all pick the same replica.
        return link.prefix_index.share(prefix_hashes) - (link.load - least) / worth, random.random()

    return max(not_full or links, key=merit)
