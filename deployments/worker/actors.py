"""The actors of a replica's ranks. torch stays out of the scheduler, which imports this module."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import ray

from deployments.heap import settle_heap
from deployments.logs import log_to_terminal
from deployments.wire.channel import Address, ChannelClosed, connect
from deployments.worker.visibility import reveal_neighbours
from engine.plan import Plan
from engine.protocol import Capacity, Step, StepResult
from engine.ranks.peers import Invitation, Peers, Reception, join

if TYPE_CHECKING:
    from engine.worker.worker import Worker

logger = logging.getLogger("forerun")


class WorkerActor:
    """Rank 0."""

    def invite(self, plan: Plan) -> Invitation:
        config = plan.config
        self._reception = Reception(ray.util.get_node_ip_address(), config.tensor_parallel_size, config.step_timeout)
        return self._reception.invitation

    def load(self, plan: Plan) -> Capacity:
        log_to_terminal()
        self._peers = self._reception.admit()
        reveal_neighbours(self._peers)
        self._worker = self._start(plan)
        settle_heap()
        return self._worker.capacity

    def run(self, scheduler: Address) -> None:
        try:
            asyncio.run(_answer(scheduler, self._worker.execute, self._peers))
        except Exception:
            logger.exception("The worker failed.")
            raise

    def _start(self, plan: Plan) -> "Worker":
        from engine.worker.startup import start_worker

        return start_worker(plan, peers=self._peers)


# Not a method, since one coroutine would make Ray run the whole actor in an event loop.
async def _answer(scheduler: Address, execute: Callable[[Step], StepResult], peers: Peers) -> None:
    """Answer each step with its result, and each ping (None) with None. The next step is already in the socket."""
    with contextlib.closing(await connect(scheduler)) as channel, contextlib.suppress(ChannelClosed):
        while True:
            if (step := await channel.receive()) is None:
                peers.call_roll()
            channel.send(None if step is None else execute(step))
            await channel.flush()


class FollowerActor:
    """Any other rank. Of its start, the log has rank 0's account."""

    def load(self, plan: Plan, invitation: Invitation, rank: int) -> None:
        self._peers = join(invitation, rank, ray.util.get_node_ip_address())
        reveal_neighbours(self._peers)
        from engine.worker.startup import start_follower

        self._rank = start_follower(plan, self._peers)
        settle_heap()

    def run(self) -> None:
        log_to_terminal()
        try:
            self._rank.follow()
        except Exception:
            logger.exception("Rank %d failed.", self._peers.rank)
            raise
