"""Replicas of several ranks without Ray: rank 0 is this process, and each other rank a process of its own."""

import contextlib
import dataclasses
import multiprocessing

from engine.config import SpeculativeConfig
from engine.local import LocalEngine
from engine.ranks.peers import Reception, join
from engine.resolve import resolve
from engine.worker.startup import start_follower, start_worker
from test_support.engine import Answer, Rig

LOOPBACK = "127.0.0.1"


def _follow(plan, invitation, rank, host):
    start_follower(plan, join(invitation, rank, host), threads=1).follow()


class Replica:
    """`apart` gives the followers another loopback address, so that they seem to be on another machine."""

    def __init__(self, config, apart=False):
        plan = resolve(config)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # so that only the first follower waits for the imports
        reception = Reception(LOOPBACK, config.tensor_parallel_size, config.step_timeout)
        host = "127.0.0.2" if apart else LOOPBACK
        self.followers = [
            context.Process(target=_follow, args=(plan, reception.invitation, rank, host), daemon=True)
            for rank in range(1, config.tensor_parallel_size)
        ]
        for follower in self.followers:
            follower.start()
        self.peers = reception.admit()
        self.worker = start_worker(plan, threads=1, peers=self.peers)
        self.engine = LocalEngine(self.worker)

    def run(self, *requests):
        return self.engine.run(requests)

    def answer(self, request):
        return Answer.of(self.run(request)[request.id])

    def close(self):
        self.peers.close()
        for follower in self.followers:
            follower.kill()
            follower.join()


class RankedRig(Rig):
    """Starts its engines as a server does. A prediction stands in for the proposers that a test would script."""

    def __init__(self, folder, ranks, apart=False, **options):
        super().__init__(folder, **options)
        self._ranks, self._apart = ranks, apart
        self._replicas = contextlib.ExitStack()
        self._plain = {}
        self._started = 0

    def replica(self, speculative, **settings):
        settings |= {"speculative_config": SpeculativeConfig(**speculative), "tensor_parallel_size": self._ranks}
        replica = Replica(dataclasses.replace(self.plan.config, **settings), self._apart)
        self._replicas.callback(replica.close)
        return replica

    def worker(self, proposers=(), model=None, *, method, ceiling, adaptive, **limits):
        self._started += 1
        model = model or ("eagle" if self._started % 2 else None)
        draft_ranks = {"draft_tensor_parallel_size": self._ranks if self._started % 2 else 1}
        drafts = {
            None: {"method": method},
            "small": {"model": self.plan.draft.model.source, **draft_ranks},
            "twin": {"model": str(self.folder), "quantization": "none", **draft_ranks},
            "self": {},
            "eagle": {"model": str(self.head)},
        }
        return self.replica(
            {"num_speculative_tokens": ceiling, "adaptive": adaptive, **drafts[model]},
            max_model_len=limits["max_model_len"],
            block_size=limits["block_size"],
            num_gpu_blocks_override=limits["blocks"],
            max_num_batched_tokens=limits["token_budget"],
            max_num_seqs=limits["max_sequences"],
            enable_prefix_caching=limits["prefix_caching"],
        ).worker

    def plain(self, request, max_model_len=512):
        if max_model_len not in self._plain:
            settings = {"max_model_len": max_model_len, "enable_prefix_caching": False}
            self._plain[max_model_len] = self.replica({"method": "none"}, **settings)
        return self._plain[max_model_len].answer(request)

    def close(self):
        self._replicas.close()
