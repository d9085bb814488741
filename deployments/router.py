"""The Serve ingress: the HTTP surface over the replicas that Serve lists."""

import asyncio
import contextlib
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.channel import Address
from deployments.listener import serve_http
from deployments.logs import log_to_terminal
from deployments.pacing import Paced
from deployments.routing.fleet import Fleet
from deployments.settings.flags import Launch
from engine.plan import Plan

_SEARCH_SECONDS = 0.5  # between calls for replicas while some are missing
_ROLL_CALL_SECONDS = 5.0


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, plan: Plan, schedulers: DeploymentHandle[Any], own_port: Launch | None
    ) -> None:
        log_to_terminal()
        self._plan = plan
        self._own_port = own_port
        self._fleet = Fleet(plan.config, _kill_replica)
        address = await self._fleet.open(ray.util.get_node_ip_address())
        self._inviter = asyncio.create_task(self._invite(schedulers, address))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        from deployments.api.routes import create_app  # transformers stays out of the driver, which imports this module

        app = create_app(self._plan, self._fleet)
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
        while True:
            with contextlib.suppress(TimeoutError, RayError, RayServeException):
                invitations = schedulers.broadcast("meet", address, self._plan.lineage)
                await invitations.results_async(timeout_s=2, return_exceptions=True)
            await asyncio.sleep(_SEARCH_SECONDS)
            for _ in range(round(_ROLL_CALL_SECONDS / _SEARCH_SECONDS)):
                if len(self._fleet.serving) >= self._plan.config.data_parallel_size:
                    await asyncio.sleep(_SEARCH_SECONDS)


def _kill_replica(name: str) -> None:
    def kill() -> None:
        with contextlib.suppress(ValueError, RayError):  # it has gone already
            ray.kill(ray.get_actor(name))

    asyncio.get_running_loop().run_in_executor(None, kill)
