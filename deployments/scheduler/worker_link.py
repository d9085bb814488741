"""The scheduler's link to its ranks."""

import asyncio
import contextlib
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayTaskError

from deployments.scheduler.replica import WorkerLost
from deployments.wire.channel import Channel, listen
from engine.errors import StartupError
from engine.plan import Plan
from engine.protocol import Capacity, Step, StepResult
from engine.ranks.peers import RankLost


class RankActors(NamedTuple):
    """The classes of `deployments.worker.actors`, and what Ray reserves for each rank."""

    worker: type
    follower: type
    cpus: float
    gpus: int


class WorkerLink:
    """Sends steps to rank 0 in the replica's placement group. Every answer has a deadline, and idling has none."""

    def __init__(self, plan: Plan, actors: RankActors) -> None:
        def spawn(kind: type) -> Any:
            return ray.remote(kind).options(num_cpus=actors.cpus, num_gpus=actors.gpus).remote()

        self._plan = plan
        self._actor = spawn(actors.worker)
        self._followers = {rank: spawn(actors.follower) for rank in range(1, plan.config.tensor_parallel_size)}
        self._answers_due = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._answers: asyncio.Queue[StepResult | WorkerLost] = asyncio.Queue()
        self._connected: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()

    async def start(self) -> Capacity:
        capacity = await self._load()
        for rank, follower in self._followers.items():
            asyncio.wrap_future(follower.run.remote().future()).add_done_callback(partial(self._follower_ended, rank))
        server, address = await listen(ray.util.get_node_ip_address(), self._read_answers)
        with contextlib.closing(server):
            self._actor.run.remote(address)
            self._channel = await asyncio.wait_for(self._connected, 60)
        return capacity

    def send(self, step: Step | None) -> None:
        self._channel.send(step)
        self._answers_due += 1
        if self._answers_due == 1:
            self._restart_deadline()

    def ping(self) -> None:
        """Give idle ranks something to answer, so that a hang shows before a request meets it."""
        if not self._answers_due:
            self.send(None)

    async def receive(self) -> StepResult:
        answer = await self._answers.get()
        if isinstance(answer, WorkerLost):
            raise answer
        return answer

    def kill(self) -> None:
        for actor in self._actor, *self._followers.values():
            ray.kill(actor)

    async def _load(self) -> Capacity:
        """An actor that fails keeps its connections, so the first error is the cause and not another rank's echo."""
        plan = self._plan
        try:
            invitation = await self._actor.invite.remote(plan)
            loads = [follower.load.remote(plan, invitation, rank) for rank, follower in self._followers.items()]
            capacity: Capacity = (await asyncio.gather(self._actor.load.remote(plan), *loads))[0]
        except RayTaskError as error:
            if isinstance(error.cause, StartupError | RankLost):
                raise StartupError(str(error.cause)) from None
            raise
        except RayActorError as error:
            raise StartupError("A worker died while it loaded the model, perhaps for lack of memory.") from error
        return capacity

    def _follower_ended(self, rank: int, run: asyncio.Future[None]) -> None:
        """Ray tells long before a collective's deadline would. One that returns has only seen rank 0 go."""
        if not run.cancelled() and (error := run.exception()):
            fate = "broke off a forward pass" if isinstance(error, RayTaskError) else "died"
            self._answers.put_nowait(WorkerLost(f"Rank {rank} {fate}."))

    async def _read_answers(self, channel: Channel) -> None:
        self._connected.set_result(channel)
        try:
            while True:
                result = await channel.receive()
                self._answers_due -= 1
                self._restart_deadline()
                if result is not None:
                    self._answers.put_nowait(result)
        finally:
            self._answers.put_nowait(WorkerLost("The worker died."))

    def _restart_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self._answers_due:
            seconds = self._plan.config.step_timeout
            hung = WorkerLost(f"The worker did not answer within --step-timeout, {seconds:g} seconds.")
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._answers.put_nowait, hung)
