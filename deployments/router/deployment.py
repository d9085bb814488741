"""The Serve ingress: the HTTP surface over the replicas that Serve lists."""

import asyncio
import contextlib
import importlib
import itertools
import logging
import os
import sys
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import ReplicaContext
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments import ray_internals
from deployments.heap import settle_heap
from deployments.logs import log_to_terminal
from deployments.router.http.listener import serve_http
from deployments.router.pacing import Paced
from deployments.router.routing.fleet import Fleet
from deployments.router.seeds import with_own_seed
from deployments.settings.flags import Launch
from deployments.wire.channel import Address
from engine.plan import Plan

logger = logging.getLogger("forerun")

_BEAT_SECONDS = 0.5  # between invitations while replicas are missing
_ROLL_CALL_BEATS = 10  # between them otherwise
_NO_ANSWER = (TimeoutError, RayError, RayServeException)


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, plan: Plan, schedulers: DeploymentHandle[Any], own_port: Launch | None, deployment_id: str
    ) -> None:
        log_to_terminal()
        logger.info("Requests need %s API key.", "an" if plan.config.api_key else "no")
        self._plan = with_own_seed(plan, lambda number: ray_internals.claim(f"router/{deployment_id}/{number}"))
        self._own_port = own_port
        self._fleet = Fleet(plan.config, _kill_replica)
        address = await self._fleet.open(ray.util.get_node_ip_address())
        self._inviter = asyncio.create_task(self._invite(schedulers, address))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        _import_transformers_without_torch()
        from deployments.router.routes import create_app  # the driver imports this module, and needs no transformers

        app = create_app(self._plan, self._fleet)
        settle_heap()
        # `forerun serve` says by itself when a private Ray is ready.
        self._task = serve_http(app, self._own_port) if self._own_port else asyncio.create_task(self._announce())
        return Paced(app)

    async def wait_until_serving(self) -> None:
        while not self._fleet.serving:
            await asyncio.sleep(0.05)

    async def drain(self) -> bool:
        """Refuse new requests, and return once the others are answered. Tells whether there were any."""
        had_requests = await self._fleet.admission.close()
        await self._fleet.send_spans()
        return had_requests

    async def __del__(self) -> None:
        """Serve awaits this before it ends the router on purpose."""
        if hasattr(self, "_fleet"):  # there is none if the start failed
            await self._fleet.send_spans()

    async def _announce(self) -> None:
        await self.wait_until_serving()
        logger.info("Ready to serve %s.", self._plan.model_names[0])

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


def _import_transformers_without_torch() -> None:
    """Some of its releases load torch wherever it is installed, although chat templates have no use for it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it has found none
    sys.modules["torch"] = None  # type: ignore[assignment]  # the import system's mark of a module that is absent
    try:
        importlib.import_module("transformers.utils.chat_template_utils")
    finally:
        del sys.modules["torch"]


def _is_updating(own: ReplicaContext) -> bool:
    application = serve.status().applications.get(own.app_name)
    routers = application.deployments.get(own.deployment) if application else None
    return routers is not None and routers.status == "UPDATING"


def _kill_replica(name: str) -> None:
    def kill() -> None:
        with contextlib.suppress(ValueError, RayError):  # it has gone already
            ray.kill(ray_internals.replica_actor(name))

    asyncio.get_running_loop().run_in_executor(None, kill)
