"""The Serve ingress: the HTTP surface over the replicas that Serve lists."""

import asyncio
import contextlib
import gc
import itertools
import logging
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import ReplicaContext
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments import ray_internals
from deployments.logs import log_to_terminal
from deployments.router.http.listener import serve_http
from deployments.router.pacing import Paced
from deployments.router.routing.fleet import Fleet
from deployments.settings.flags import Launch
from deployments.wire.channel import Address
from engine.plan import Plan

logger = logging.getLogger("forerun")

_BEAT_SECONDS = 0.5  # between invitations while replicas are missing
_ROLL_CALL_BEATS = 10  # between them otherwise
_NO_ANSWER = (TimeoutError, RayError, RayServeException)


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, plan: Plan, schedulers: DeploymentHandle[Any], own_port: Launch | None
    ) -> None:
        log_to_terminal()
        logger.info("Requests need %s API key.", "an" if plan.config.api_key else "no")
        self._plan = plan
        self._own_port = own_port
        self._fleet = Fleet(plan.config, _kill_replica)
        address = await self._fleet.open(ray.util.get_node_ip_address())
        self._inviter = asyncio.create_task(self._invite(schedulers, address))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        from deployments.router.routes import (
            create_app,  # transformers stays out of the driver, which imports this module
        )

        app = create_app(self._plan, self._fleet)
        gc.freeze()  # or a large body would set off full collections, which walk all of transformers
        self._listener = serve_http(app, self._own_port) if self._own_port else None
        return Paced(app)

    async def wait_until_serving(self) -> None:
        while not self._fleet.serving:
            await asyncio.sleep(0.05)

    async def drain(self) -> bool:
        """Refuse new requests, and return once the others are answered. Tells whether there were any."""
        return await self._fleet.admission.close()

    async def _invite(self, schedulers: DeploymentHandle[Any], address: Address) -> None:
        """Each replica that Serve lists calls back by itself, so a frozen one delays no other for long."""
        fleet, own = self._fleet, serve.get_replica_context()
        for beat in itertools.count():
            if len(fleet.serving) < self._plan.config.data_parallel_size or beat % _ROLL_CALL_BEATS == 0:
                with contextlib.suppress(*_NO_ANSWER):
                    invitations = schedulers.broadcast("meet", address, self._plan.model_fingerprint)
                    await invitations.results_async(timeout_s=2, return_exceptions=True)
            with contextlib.suppress(*_NO_ANSWER):
                fleet.routers_changing = fleet.running_out and await asyncio.to_thread(_is_updating, own)
            await asyncio.sleep(_BEAT_SECONDS)


def _is_updating(own: ReplicaContext) -> bool:
    application = serve.status().applications.get(own.app_name)
    routers = application.deployments.get(own.deployment) if application else None
    return routers is not None and routers.status == "UPDATING"


def _kill_replica(name: str) -> None:
    def kill() -> None:
        with contextlib.suppress(ValueError, RayError):  # it has gone already
            ray.kill(ray_internals.replica_actor(name))

    asyncio.get_running_loop().run_in_executor(None, kill)
