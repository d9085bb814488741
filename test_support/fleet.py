"""Routers and replicas in one event loop, joined by their real channels, on real tiny engines."""

import asyncio
import contextlib
import dataclasses
import itertools
import random

from deployments.router.routing.fleet import Fleet
from deployments.scheduler.replica import Replica, WorkerLost
from test_support.server import parse_samples, total


class InlineWorker:
    """`before_step(step)` may raise `WorkerLost`. Clearing `awake` makes the next step take until it is set."""

    def __init__(self, worker, before_step):
        self.worker, self.before_step = worker, before_step
        self.steps, self.awake = asyncio.Queue(), asyncio.Event()
        self.awake.set()

    def send(self, step):
        self.steps.put_nowait(step)

    async def receive(self):
        step = await self.steps.get()
        await asyncio.sleep(0)
        await self.awake.wait()
        self.before_step(step)
        return self.worker.execute(step)

    def kill(self):
        pass


class Application:
    """Stands in for Serve: it introduces routers and replicas, and replaces a replica whose worker is lost."""

    def __init__(self, rig, new_worker=None, **settings):
        config = dataclasses.replace(rig.plan.config, **{"disable_log_requests": True, "block_size": 4} | settings)
        self.plan = dataclasses.replace(rig.plan, config=config)
        self.new_worker = new_worker or rig.worker
        self.before_step = lambda step: None
        self.routers, self.replicas, self.killed, self.deaths = {}, {}, [], 0
        self._names = map(str, itertools.count())

    async def add_router(self):
        router = Fleet(self.plan.config, self.killed.append)
        self.routers[router] = await router.open("127.0.0.1")
        for replica in self.replicas:
            replica.meet(self.routers[router])
        await until(lambda: len(router.serving) == len(self.replicas))
        return router

    def add_replica(self):
        def before_step(step):
            try:
                self.before_step(step)
            except WorkerLost:
                self.deaths += 1
                del self.replicas[replica]
                self.add_replica()
                raise

        worker, name = InlineWorker(self.new_worker(), before_step), next(self._names)
        replica = Replica(self.plan, worker, worker.worker.capacity, name, name)
        self.replicas[replica] = worker
        for address in self.routers.values():
            replica.meet(address)
        return replica

    async def start(self, replicas):
        for _ in range(replicas):
            self.add_replica()
        return await self.add_router()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def outputs_of(router, *choices):
    async with contextlib.aclosing(router.generate(choices)) as outputs:
        return [output async for output in outputs]


async def metric(router, name, **labels):
    return total(parse_samples((await router.metrics()).decode()), name, **labels)


def words(rng, count):
    return rng.choices(range(3, 400), k=count)


async def hit_rate(rig, replicas, routers=1):
    """Of twelve conversations of five turns at once, which share a system prompt. Turns alternate between routers."""
    app = Application(rig)
    entrances = [await app.start(replicas), *[await app.add_router() for _ in range(routers - 1)]]
    system = words(random.Random(0), 20)

    async def converse(number):
        rng, history = random.Random(number), list(system)
        for turn in range(5):
            history += words(rng, 30)
            request = rig.request(history, f"{number}-{turn}", max_tokens=8, ignore_eos=True)
            outputs = await outputs_of(entrances[turn % routers], request)
            history += [token for output in outputs for token in output.tokens]
            await asyncio.sleep(rng.uniform(0.1, 0.2))  # a user takes a moment, and so does news to other routers

    await asyncio.gather(*map(converse, range(1, 13)))
    for number in range(replicas):
        assert await metric(entrances[-1], "generation_tokens_total", replica=str(number)) > 0
    hits, queries = [await metric(entrances[0], f"prefix_cache_{name}_total") for name in ("hits", "queries")]
    return hits / queries
