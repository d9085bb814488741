"""Rank 0 takes the other rank along through trees, moves and replays. Here the ranks are threads."""

import random
from concurrent.futures import ThreadPoolExecutor

from engine.config import Config
from engine.model.cache import KVCache, Slots
from engine.model.weights import load_weights
from engine.ranks.peers import Reception, join
from engine.ranks.rank import Rank
from engine.resolve import resolve
from test_support.families import write_family
from test_support.ranks import LOOPBACK
from test_support.tree_steps import check_tree_steps


def test_steps_of_trees_equal_plain_decoding_on_two_ranks(tmp_path):
    plan = resolve(Config(str(write_family(tmp_path, "qwen3.5-moe")), kernels="cpu", tensor_parallel_size=2))
    reception = Reception(LOOPBACK, 2, 60)

    def start(peers):
        rank = Rank.start(plan, peers, threads=1)
        weights = load_weights(plan.target, plan.config, rank.kernels, None, rank.shard)
        cache = KVCache(plan.target, rank.kernels, 64, 5, rank.shard, Slots(4))
        return rank, rank.decoder(plan.target, weights, cache, plan.max_model_len)

    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(lambda: start(join(reception.invitation, 1, LOOPBACK))[0].follow())
        peers = reception.admit()
        try:
            check_tree_steps(start(peers)[1], random.Random(0), steps=3, nodes=12)
        finally:
            peers.close()
        follower.result()
