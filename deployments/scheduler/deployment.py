"""The Serve deployment whose replicas each hold a scheduler and its ranks."""

import logging

import ray
from ray import serve

from deployments import ray_internals
from deployments.heap import settle_heap
from deployments.logs import log_to_terminal
from deployments.scaling import LOAD, POLICY
from deployments.scheduler.replica import Replica, WorkerLost
from deployments.scheduler.worker_link import RankActors, WorkerLink
from deployments.wire.channel import Address
from engine.plan import Plan

logger = logging.getLogger("forerun")


class SchedulerReplica:
    async def __init__(self, plan: Plan, actors: RankActors) -> None:  # type: ignore[misc]
        log_to_terminal()
        context = serve.get_replica_context()
        scaling = ray_internals.autoscaling_of(context)
        if scaling and scaling.policy.is_default_policy_function():
            logger.warning("autoscaling_config needs `policy: {policy_function: %s}`, or Serve sees no load.", POLICY)
        self._model_fingerprint = plan.model_fingerprint
        self._worker = WorkerLink(plan, actors)
        capacity = await self._worker.start()
        settle_heap()
        name = str(ray.get_runtime_context().get_actor_name())
        self._replica = Replica(plan, self._worker, capacity, context.replica_id.unique_id, name)

    async def __del__(self) -> None:
        """Serve awaits this before it ends the replica on purpose."""
        if hasattr(self, "_replica"):  # there is none if the start failed
            await self._replica.drain()

    async def meet(self, router: Address, model_fingerprint: tuple[object, ...]) -> None:
        """During a redeployment, a router and a replica may stand for different models."""
        if model_fingerprint == self._model_fingerprint:
            self._replica.meet(router)

    async def check_health(self) -> None:
        """Serve calls this every few seconds, and replaces the replica if it keeps raising."""
        if self._replica.failure:
            raise WorkerLost(self._replica.failure)
        self._worker.ping()

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {LOAD: self._replica.held}
