"""A worker on this machine's first GPUs, one for each rank, without Ray."""

import contextlib
import multiprocessing
from collections.abc import Iterator

import torch

from engine.plan import Plan
from engine.ranks.peers import Invitation, Reception, join
from engine.worker.startup import start_follower, start_worker
from engine.worker.worker import Worker

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def started(plan: Plan) -> Iterator[Worker]:
    ranks = plan.config.tensor_parallel_size
    with contextlib.ExitStack() as stack:
        peers = None
        if ranks > 1:
            reception = Reception(_LOOPBACK, ranks, plan.config.step_timeout)
            for rank in range(1, ranks):
                arguments = plan, reception.invitation, rank
                follower = multiprocessing.get_context("spawn").Process(target=_follow, args=arguments, daemon=True)
                follower.start()
                stack.callback(follower.kill)
            peers = stack.enter_context(contextlib.closing(reception.admit()))
        yield start_worker(plan, peers=peers, grammars=False)


def _follow(plan: Plan, invitation: Invitation, rank: int) -> None:
    if rank < torch.cuda.device_count():
        torch.cuda.set_device(rank)
    start_follower(plan, join(invitation, rank, _LOOPBACK)).follow()
