"""The Serve ingress: the HTTP surface, and its way to the replicas."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException, RequestCancelledError
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from deployments.api.backend import Unavailable
from deployments.feeds import Inbox, Mailbox
from deployments.logs import log_to_terminal
from deployments.metrics import render
from engine.plan import Plan
from engine.protocol import Output, Request

logger = logging.getLogger("forerun")

_ANSWER_SECONDS = 3.0  # a scheduler never computes, so one that takes longer to answer is not there
_NO_ANSWER = (TimeoutError, RayError, RayServeException)


class Router:
    """Implements `deployments.api.backend.Backend`."""

    async def __init__(self, plan: Plan, schedulers: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        log_to_terminal()
        self._plan = plan
        self._schedulers = schedulers
        self._inbox = Inbox()
        self._address = await self._inbox.open(ray.util.get_node_ip_address())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        from deployments.api.routes import create_app  # transformers stays out of the driver, which imports this module

        return create_app(self._plan, self)

    async def generate(self, choices: Sequence[Request]) -> AsyncGenerator[Output, None]:
        with self._inbox.mailbox([choice.id for choice in choices]) as mailbox:
            call = self._schedulers.generate.remote(tuple(choices), self._address)
            watcher = asyncio.create_task(_report_failure(call, mailbox))
            unfinished = len(choices)
            try:
                while unfinished:
                    output = await self._next_output(mailbox, watcher)
                    unfinished -= output.finish is not None
                    yield output
            finally:
                if unfinished:
                    call.cancel()

    async def healthy(self) -> bool:
        try:
            return any(answer is True for answer in await self._ask_replicas("serving"))
        except _NO_ANSWER:
            return False

    async def metrics(self) -> bytes:
        try:
            answers = await self._ask_replicas("collect_metrics")
        except _NO_ANSWER:
            answers = []
        return render(answer for answer in answers if isinstance(answer, list))

    def grammar_compiled(self, seconds: float) -> None:
        # Replicas keep all the metrics, so that a scrape of any router gives the same figures.
        self._schedulers.grammar_compiled.remote(seconds)

    async def _ask_replicas(self, method: str) -> list[Any]:
        """Each replica's answer, or the exception in its place."""
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await self._schedulers.broadcast(method).results_async(return_exceptions=True)

    async def _next_output(self, mailbox: Mailbox, watcher: asyncio.Task[None]) -> Output:
        """A request may wait in a replica's queue for any time, but not for a replica that never comes."""
        while True:
            try:
                async with asyncio.timeout(self._plan.config.step_timeout):
                    arrival = await mailbox.get()
            except TimeoutError:
                if (watcher.done() or not await self.healthy()) and mailbox.empty():
                    raise Unavailable("No replica is answering.") from None
                continue
            if isinstance(arrival, Exception):
                raise arrival
            return arrival


async def _report_failure(call: Any, mailbox: Mailbox) -> None:
    try:
        failure = await call
    except RequestCancelledError:
        failure = "The request was cancelled."
    except Exception as error:
        logger.warning("A call to a replica failed: %s", error)
        failure = f"The replica failed ({type(error).__name__})."
    if failure:
        mailbox.put_nowait(Unavailable(failure))
