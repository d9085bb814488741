"""A replica without Ray: it takes requests from routers, keeps its worker busy and sends the tokens back."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterable, Iterator
from importlib.metadata import version
from typing import Protocol

from deployments.scheduler.metrics import Metrics
from deployments.scheduler.router_link import RouterLink
from deployments.scheduler.traffic import Traffic
from deployments.wire.channel import Address, ChannelClosed, connect
from deployments.wire.messages import HEARTBEAT_SECONDS, Counts, Hello, Scrape, Scraped, Submit, ToReplica, Withdraw
from engine.plan import Plan
from engine.protocol import Capacity, Finish, Output, ReplicaFingerprint, Step, StepResult
from engine.scheduling.scheduler import Scheduler

logger = logging.getLogger("forerun")


class WorkerLost(Exception):
    """A rank has died or hangs. The message says which."""


class StepRunner(Protocol):
    """The link to rank 0."""

    def send(self, step: Step) -> None: ...

    async def receive(self) -> StepResult:
        """Raises `WorkerLost`."""

    def kill(self) -> None: ...


class Replica:
    """Its routers learn that it has failed when it hangs up on them."""

    def __init__(self, plan: Plan, worker: StepRunner, capacity: Capacity, label: str, name: str) -> None:
        """`label` stands in the metrics, and `name` lets a router end the process."""
        self.failure: str | None = None
        weights, arithmetic = capacity.fingerprint
        fingerprint = ReplicaFingerprint(weights, (*arithmetic, f"forerun {version('forerun')}"))
        self._hello = Hello(name, fingerprint, capacity.max_model_len)
        self._worker = worker
        self._scheduler = Scheduler(capacity)
        self._metrics = Metrics(plan, label)
        self._traffic = Traffic(plan.config, self._metrics)
        self._routers: set[Address] = set()  # connected or about to be
        self._links: set[RouterLink] = set()
        self._link_of: dict[str, RouterLink] = {}  # by request id
        self._draining = False
        self._tasks: set[asyncio.Task[None]] = set()
        for work in self._run(), self._beat(), self._traffic.log_summaries(self._scheduler.load):
            self._spawn(work)

    @property
    def held(self) -> int:
        """Requests that run or wait. Each of a prompt's choices is one."""
        return len(self._link_of)

    def meet(self, router: Address) -> None:
        if not (router in self._routers or self._draining or self.failure):
            self._routers.add(router)
            self._spawn(self._serve(router))

    async def drain(self) -> None:
        """Returns once no router needs this replica. The worker's end is then no failure."""
        self._draining = True
        self._report(due=True)
        while self._links:
            await asyncio.sleep(0.1)
        self.stop()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self) -> None:
        with self._failing_on_error():
            while True:
                self._absorb(await self._worker.receive())

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._report(due=True)

    async def _serve(self, router: Address) -> None:
        with self._failing_on_error(), contextlib.ExitStack() as stack, contextlib.suppress(ChannelClosed):
            stack.callback(self._routers.remove, router)
            channel = stack.enter_context(contextlib.closing(await connect(router)))
            channel.send(self._hello)
            self._report()  # the others get the changes so far, which the full list already includes
            link = RouterLink(channel, self._scheduler.pool.prefix_hashes())
            self._links.add(link)
            stack.callback(self._part_from, link)
            while True:
                self._send_steps()
                self._report()
                self._obey(link, await channel.receive())

    def _obey(self, link: RouterLink, message: ToReplica) -> None:
        match message:
            case Submit():
                self._submit(link, message)
            case Withdraw(request_ids, aborted):
                self._withdraw(link.request_ids.intersection(request_ids), "abort" if aborted else None)
            case Counts():
                self._metrics.add_router_counts(message)
            case Scrape():
                link.channel.send(Scraped(self._metrics.collect(self._scheduler.load())))

    def _submit(self, link: RouterLink, submit: Submit) -> None:
        request_ids = [choice.id for choice in submit.choices]
        try:
            self._scheduler.add(submit.choices)
        except ValueError as error:
            logger.error("%s cannot run. %s", submit.choices[0].public_id or request_ids[0], error)
            link.outputs += [Output(each, 0, 0, finish=Finish("error", error=str(error))) for each in request_ids]
            return
        self._traffic.arrived(submit.choices, submit.age, submit.milestones)
        if submit.failover:
            self._metrics.failed_over(len(request_ids))
        link.request_ids.update(request_ids)
        self._link_of.update(dict.fromkeys(request_ids, link))

    def _absorb(self, result: StepResult) -> None:
        outputs = self._scheduler.absorb(result)
        self._send_steps()
        self._metrics.step_ran(result, self._scheduler.drain_events())
        self._traffic.advanced(outputs)
        for output in outputs:
            self._link_of[output.request_id].outputs.append(output)
            if output.finish:
                self._forget(output.request_id)
        self._report()

    def _send_steps(self) -> None:
        while (step := self._scheduler.plan()) is not None:
            self._worker.send(step)
            for request in step.arrivals:
                self._link_of[request.id].started.append(request.id)
                self._traffic.started(request.id)

    def _report(self, due: bool = False) -> None:
        changes, quarantined = self._scheduler.pool.drain_changes(), self._scheduler.quarantined
        for link in self._links:
            link.prefix_hashes.update(changes)
            link.report(self.held, quarantined, self._draining, due=due)

    def _withdraw(self, request_ids: Iterable[str], reason: str | None) -> None:
        for request_id in request_ids:
            self._forget(request_id)
            self._scheduler.abort(request_id)
            if reason:
                self._traffic.ended(request_id, reason)
            else:
                self._traffic.moved(request_id)

    def _forget(self, request_id: str) -> None:
        self._link_of.pop(request_id).request_ids.remove(request_id)

    def _part_from(self, link: RouterLink) -> None:
        self._links.remove(link)
        if not self.failure:
            self._withdraw(list(link.request_ids), "abort")
            self._send_steps()
            self._report()

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            lost = isinstance(error, WorkerLost)
            self.failure = str(error) if lost else "The scheduler failed."
            logger.error("%s Serve will replace this replica.", self.failure, exc_info=not lost)
            self.stop()
            self._worker.kill()
