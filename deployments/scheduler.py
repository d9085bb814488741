"""The Serve deployment that is one replica: it owns the queue and the blocks, and keeps its worker busy."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from prometheus_client import Metric
from ray import serve

from deployments.channel import Address
from deployments.feeds import Feeds
from deployments.logs import log_to_terminal
from deployments.metrics import Metrics
from deployments.placement import Placement
from deployments.traffic import Traffic
from deployments.workers import WorkerLink, WorkerLost
from engine.plan import Plan
from engine.protocol import Output, Request, StepResult
from engine.scheduling.scheduler import Scheduler

logger = logging.getLogger("forerun")


class _Call(NamedTuple):
    """One open call of `generate`."""

    router: Address
    unfinished: set[str]
    outcome: asyncio.Future[str | None]

    def end(self, failure: str | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(failure)


class SchedulerReplica:
    async def __init__(self, plan: Plan, placement: Placement) -> None:  # type: ignore[misc]  # Serve awaits it
        log_to_terminal()
        self._worker = WorkerLink(plan, placement)
        self._scheduler = Scheduler(await self._worker.start())
        self._metrics = Metrics(plan, serve.get_replica_context().replica_id.unique_id)
        self._traffic = Traffic(plan.config, self._metrics)
        self._feeds = Feeds(on_closed=self._drop_router, on_unwanted=self._drop_request)
        self._calls: dict[str, _Call] = {}  # by request id
        self._failure: str | None = None
        self._tasks = [
            asyncio.create_task(self._run()),
            asyncio.create_task(self._traffic.log_summaries(self._scheduler.load)),
        ]

    def __del__(self) -> None:
        """Serve calls this before it ends the replica on purpose, so the worker's end is then no failure."""
        for task in getattr(self, "_tasks", ()):  # there are none if the start failed
            task.cancel()

    async def generate(self, choices: Sequence[Request], router: Address) -> str | None:
        """Run the choices and feed their outputs to the router. Returns why it could not, or None.

        The call stays open until they end, which shows Serve the true load. Cancelling it aborts them.
        """
        await self._feeds.open(router)
        if self._failure:
            return self._failure
        self._scheduler.add(choices)
        self._traffic.arrived(choices)
        call = _Call(router, {choice.id for choice in choices}, asyncio.get_running_loop().create_future())
        self._calls.update(dict.fromkeys(call.unfinished, call))
        try:
            self._send_steps()
            return await call.outcome
        finally:
            self._abandon(call)

    async def serving(self) -> bool:
        return self._failure is None

    async def check_health(self) -> None:
        """Serve calls this every few seconds, and replaces the replica if it keeps raising."""
        if self._failure:
            raise WorkerLost(self._failure)
        self._worker.ping()

    async def collect_metrics(self) -> list[Metric]:
        return self._metrics.collect(self._scheduler.load())

    async def grammar_compiled(self, seconds: float) -> None:
        self._metrics.grammar_compiled(seconds)

    async def _run(self) -> None:
        try:
            while True:
                self._absorb(await self._worker.receive())
        except WorkerLost as error:
            self._fail(str(error))
        except Exception:
            logger.exception("The scheduler failed.")
            self._fail("The scheduler failed.")

    def _absorb(self, result: StepResult) -> None:
        outputs = self._scheduler.absorb(result)
        self._send_steps()
        self._metrics.step_ran(result, self._scheduler.drain_events())
        by_router: defaultdict[Address, list[Output]] = defaultdict(list)
        for output in outputs:
            self._traffic.advanced(output)
            call = self._calls[output.request_id]
            by_router[call.router].append(output)
            if output.finish:
                self._finish(call, output.request_id)
        for router, batch in by_router.items():
            self._feeds.send(router, batch)

    def _send_steps(self) -> None:
        while not self._failure and (step := self._scheduler.plan()) is not None:
            self._worker.send(step)

    def _finish(self, call: _Call, request_id: str) -> None:
        del self._calls[request_id]
        call.unfinished.remove(request_id)
        if not call.unfinished:
            call.end(None)

    def _abandon(self, call: _Call) -> None:
        for request_id in call.unfinished:
            del self._calls[request_id]
            self._scheduler.abort(request_id)
            self._traffic.ended(request_id, "error" if self._failure else "abort")
        self._send_steps()

    def _drop_request(self, request_id: str) -> None:
        if call := self._calls.get(request_id):
            call.end("The router no longer waits for the request.")

    def _drop_router(self, router: Address) -> None:
        for call in self._calls.values():
            if call.router == router:
                call.end("The connection between the router and the replica broke.")

    def _fail(self, reason: str) -> None:
        logger.error("%s Serve will replace this replica.", reason)
        self._failure = reason
        self._worker.kill()
        for call in self._calls.values():
            call.end(reason)
