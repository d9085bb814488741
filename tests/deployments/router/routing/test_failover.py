"""A request that changes replica gets the answer of one that was never disturbed."""

import asyncio
import contextlib
import dataclasses
import random

import pytest

from deployments.router.backend import Poisonous, Unavailable
from deployments.router.routing import fleet, replica_link
from deployments.scheduler.replica import WorkerLost
from engine.scheduling.entry import TRIAL_TOKENS
from test_support.engine import Answer
from test_support.fleet import Application, metric, outputs_of, until
from test_support.sameness import MAX_MODEL_LEN, draw_request


def endless(rig, id="r", **options):
    options = {"max_tokens": 120, "ignore_eos": True, "temperature": 1.0, "seed": 5} | options
    return rig.request(id=id, **options)


async def run_with_deaths(rig, seed):
    rng = random.Random(seed)
    stem = rng.choices(range(3, 12), k=rng.randint(0, 50))
    requests = [draw_request(rig, rng, str(index), stem)[0] for index in range(rng.randint(1, 5))]
    limits = {"max_model_len": MAX_MODEL_LEN, "token_budget": rng.choice([7, 64])}
    app = Application(rig, lambda: rig.worker(model=rng.choice([None, "self"]), method="suffix", **limits))
    router = await app.start(rng.choice([1, 2]))

    def die_now_and_then(step):
        if rng.random() < 0.08 and not any(replica._scheduler.quarantined for replica in app.replicas):
            raise WorkerLost("It died.")

    app.before_step = die_now_and_then
    groups = [requests[:2], *([request] for request in requests[2:])]
    runs = await asyncio.gather(*(outputs_of(router, *group) for group in groups))
    for request in requests:
        own = [output for run in runs for output in run if output.request_id == request.id]
        assert Answer.of(own) == rig.plain(request, MAX_MODEL_LEN), f"seed {seed}, request {request.id}"
        assert len({output.cached_tokens for output in own}) == 1
    assert await metric(router, "kv_cache_usage_perc") == 0
    return app.deaths


def test_tokens_logprobs_and_ends_are_the_same_whenever_replicas_die(rig):
    assert sum(asyncio.run(run_with_deaths(rig, seed)) for seed in range(40)) > 60


def test_a_failover_is_counted_and_its_prompt_is_not_counted_again(rig):
    async def scenario():
        app = Application(rig)
        router = await app.start(1)

        def die_once(step):
            if step.number == 10 and not app.deaths:
                raise WorkerLost("It died.")

        app.before_step = die_once
        await outputs_of(router, endless(rig, "a"), endless(rig, "b"))
        names = "request_failovers_total", "prompt_tokens_total", "time_to_first_token_seconds_count"
        return [await metric(router, name) for name in (*names, "request_success_total")]

    assert asyncio.run(scenario()) == [2, 0, 0, 2]


@pytest.mark.parametrize(("replicas", "place"), [(1, 0), (1, 3), (1, 6), (3, 6)])
@pytest.mark.parametrize("deadly_position", [0, 30])
def test_a_request_that_kills_its_replicas_fails_alone(rig, replicas, place, deadly_position):
    innocents = [endless(rig, f"innocent-{seed}", seed=seed, max_tokens=50) for seed in range(6)]
    requests = [*innocents[:place], endless(rig, "poison"), *innocents[place:]]

    async def scenario():
        app = Application(rig)
        router = await app.start(replicas)

        def die_on_poison(step):
            if any(grant.request_id.startswith("poison") and grant.limit > deadly_position for grant in step.grants):
                raise WorkerLost("It died.")

        app.before_step = die_on_poison
        runs = [outputs_of(router, request) for request in requests]
        return await asyncio.gather(*runs, return_exceptions=True), app.deaths

    outputs, deaths = asyncio.run(scenario())
    assert isinstance(outputs.pop(place), Poisonous)
    assert deaths == 3
    assert list(map(Answer.of, outputs)) == list(map(rig.plain, innocents))


def test_a_request_that_only_waited_on_the_lost_replicas_is_not_quarantined(rig):
    async def scenario():
        app, quarantined = Application(rig, lambda: rig.worker(max_sequences=1)), []
        router = await app.start(1)

        def die_twice(step):
            quarantined.extend(request.id for request in step.arrivals if request.quarantined)
            if app.deaths < 2:
                raise WorkerLost("It died.")

        app.before_step = die_twice
        await asyncio.gather(*(outputs_of(router, endless(rig, id, max_tokens=3)) for id in "abc"))
        return quarantined

    assert asyncio.run(scenario()) == ["a/2"]


def test_a_quarantined_request_has_the_worker_to_itself_for_its_trial_and_no_longer(rig):
    engine, other = rig.engine(), endless(rig, "other")
    engine.scheduler.add([other])
    steps = [engine.step() for _ in range(5)]
    engine.scheduler.add([endless(rig, "quarantined", quarantined=True)])
    while not engine.scheduler.idle:
        steps.append(engine.step())
    company = [len(step) for step in steps if any(output.request_id == "quarantined" for output in step)]
    assert company[:TRIAL_TOKENS] == [1] * TRIAL_TOKENS
    assert company[TRIAL_TOKENS + 2] == 2
    assert Answer.of([output for step in steps for output in step if output.request_id == "other"]) == rig.plain(other)


@pytest.mark.usefixtures("quick_beats")
def test_requests_leave_a_frozen_scheduler_which_is_killed_after_the_step_timeout(rig):
    async def scenario():
        app = Application(rig, step_timeout=1)
        router = await app.start(2)
        run = asyncio.create_task(outputs_of(router, endless(rig)))
        await until(lambda: any(replica.held for replica in app.replicas))
        (frozen,) = [replica for replica in app.replicas if replica.held]
        frozen._report = lambda due=False: None
        outputs = await run
        assert len(router.serving) == 1
        await until(lambda: app.killed)
        assert app.killed == [frozen._hello.name]
        return outputs

    assert Answer.of(asyncio.run(scenario())) == rig.plain(endless(rig))


def test_a_request_does_not_wait_for_ever_for_a_replica(rig, monkeypatch):
    monkeypatch.setattr(fleet, "REPLACEMENT_SECONDS", 0.05)

    async def scenario():
        router = await Application(rig).start(0)
        assert not await router.healthy()
        await outputs_of(router, endless(rig))

    with pytest.raises(Unavailable, match="No replica has come up"):
        asyncio.run(scenario())


@pytest.mark.usefixtures("quick_beats")
def test_a_request_that_nobody_reads_stops_and_later_goes_on_even_if_the_last_replica_drains(rig, monkeypatch):
    monkeypatch.setattr(replica_link, "MOST_UNREAD", 10)
    monkeypatch.setattr(replica_link, "UNREAD_STEPS", 1)
    monkeypatch.setattr(fleet, "_LAST_RESORT_BEATS", 2)
    request = endless(rig, max_tokens=300, presence_penalty=0.5)

    async def scenario():
        app = Application(rig)
        router = await app.start(1)
        (replica,) = app.replicas
        async with contextlib.aclosing(router.generate([request])) as outputs:
            first = await anext(outputs)
            await until(lambda: not replica.held)
            assert await metric(router, "generation_tokens_total") < 30
            drained = asyncio.create_task(replica.drain())
            await asyncio.sleep(0.5)
            rest = [output async for output in outputs]
        await drained
        assert [replica._metrics.total(f"request_{name}_total") for name in ("success", "failovers")] == [1, 0]
        assert replica._metrics.total("e2e_request_latency_seconds_sum") > 0.5
        return [first, *rest]

    assert Answer.of(asyncio.run(scenario())) == rig.plain(request)


def test_a_request_that_the_scheduler_rejects_fails_alone(rig):
    async def scenario():
        router = await Application(rig).start(1)
        broken = dataclasses.replace(endless(rig, "broken"), prompt=())
        return await asyncio.gather(outputs_of(router, broken), outputs_of(router, endless(rig)))

    (failure,), outputs = asyncio.run(scenario())
    assert failure.finish.reason == "error"
    assert Answer.of(outputs) == rig.plain(endless(rig))


@pytest.mark.usefixtures("quick_beats")
def test_a_replica_that_drains_finishes_its_requests_and_gets_no_more(rig):
    async def scenario():
        app = Application(rig)
        router = await app.start(1)
        ((old, worker),) = app.replicas.items()
        worker.awake.clear()
        run = asyncio.create_task(outputs_of(router, endless(rig)))
        app.add_replica()
        await until(lambda: old.held and len(router.serving) == 2)
        drained = asyncio.create_task(old.drain())
        await until(lambda: len(router.serving) == 1)
        await asyncio.gather(*(outputs_of(router, endless(rig, str(index), max_tokens=2)) for index in range(8)))
        assert (old.held, drained.done()) == (1, False)
        worker.awake.set()
        await drained
        assert await metric(router, "request_failovers_total") == 0
        return await run

    assert Answer.of(asyncio.run(scenario())) == rig.plain(endless(rig))


@pytest.mark.usefixtures("quick_beats")
def test_the_last_replica_serves_on_until_the_old_routers_are_replaced(rig, monkeypatch):
    monkeypatch.setattr(fleet, "_LAST_RESORT_BEATS", 2)

    async def scenario():
        app = Application(rig)
        router = await app.start(1)
        router.routers_changing = True
        drained = asyncio.create_task(next(iter(app.replicas)).drain())
        await asyncio.sleep(0.5)
        assert router.running_out
        outputs = await outputs_of(router, endless(rig))
        router.routers_changing = False
        await drained
        return outputs

    assert Answer.of(asyncio.run(scenario())) == rig.plain(endless(rig))
