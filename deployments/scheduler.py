"""The Serve deployment whose replicas each hold a scheduler and its ranks."""

import gc
import logging

import ray
from ray import serve

from deployments.actors import WorkerActor
from deployments.channel import Address
from deployments.logs import log_to_terminal
from deployments.placement import Placement
from deployments.replica import Replica, WorkerLost
from deployments.scaling import LOAD, POLICY
from deployments.workers import WorkerLink
from engine.plan import Plan

logger = logging.getLogger("forerun")


class SchedulerReplica:
    async def __init__(self, plan: Plan, placement: Placement, worker: type[WorkerActor]) -> None:  # type: ignore[misc]
        log_to_terminal()
        context = serve.get_replica_context()
        scaling = context._deployment_config.autoscaling_config
        if scaling and scaling.policy.is_default_policy_function():
            logger.warning("autoscaling_config needs `policy: {policy_function: %s}`, or Serve sees no load.", POLICY)
        self._lineage = plan.lineage
        self._worker = WorkerLink(plan, placement, worker)
        capacity = await self._worker.start()
        gc.freeze()  # or a full collection would now and then walk all of Ray, in the middle of a step
        name = str(ray.get_runtime_context().get_actor_name())
        self._replica = Replica(plan, self._worker, capacity, context.replica_id.unique_id, name)

    async def __del__(self) -> None:
        """Serve awaits this before it ends the replica on purpose."""
        if hasattr(self, "_replica"):  # there is none if the start failed
            await self._replica.drain()

    async def meet(self, router: Address, lineage: tuple[object, ...]) -> None:
        """During a redeployment, a router and a replica may stand for different models."""
        if lineage == self._lineage:
            self._replica.meet(router)

    async def check_health(self) -> None:
        """Serve calls this every few seconds, and replaces the replica if it keeps raising."""
        if self._replica.failure:
            raise WorkerLost(self._replica.failure)
        self._worker.ping()

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {LOAD: self._replica.held}
