import asyncio
import random
from itertools import pairwise

import pytest

from deployments.router.admission import QueueFull
from deployments.router.routing import prefix_index
from deployments.router.routing.prefix_index import PrefixIndex
from engine.scheduling.prefixes import prefix_hashes
from test_support.fleet import Application, hit_rate, metric, outputs_of, until, words


def start_all(rig, app, router, prompts):
    """With the workers at rest, so that the requests stay where they were sent."""
    for worker in app.replicas.values():
        worker.awake.clear()
    requests = [rig.request(prompt, str(index), max_tokens=2) for index, prompt in enumerate(prompts)]
    return [asyncio.create_task(outputs_of(router, request)) for request in requests]


def loads(app):
    return sorted(replica.held for replica in app.replicas)


@pytest.mark.usefixtures("quick_beats")
@pytest.mark.parametrize("routers", [1, 2])
def test_conversations_hit_the_cache_of_two_replicas_nearly_as_often_as_that_of_one(rig, routers):
    assert asyncio.run(hit_rate(rig, 2, routers)) >= 0.9 * asyncio.run(hit_rate(rig, 1)) > 0.5


@pytest.mark.parametrize(("count", "fewest", "most"), [(6, 0, 6), (60, 12, 30)])
def test_a_few_requests_on_one_prefix_stay_together_and_many_spread(rig, count, fewest, most):
    async def scenario():
        app = Application(rig)
        router = await app.start(3)
        runs = start_all(rig, app, router, [[7] * 100 + [index] for index in range(count)])
        await until(lambda: sum(loads(app)) == len(runs))
        return loads(app)

    spread = asyncio.run(scenario())
    assert fewest <= spread[0] <= spread[-1] <= most
    assert count > 6 or spread[-1] == count


@pytest.mark.usefixtures("quick_beats")
def test_every_routers_prefix_index_is_the_cache_itself_through_evictions(rig):
    async def scenario():
        app = Application(rig, lambda: rig.worker(max_model_len=128, blocks=64))
        early, rng = await app.start(1), random.Random(0)
        (replica,) = app.replicas
        prompts = [words(rng, rng.randint(20, 100)) for _ in range(20)]
        for index, prompt in enumerate(prompts):
            await outputs_of(early, rig.request(prompt, str(index), max_tokens=3))
            if index == 17:
                late = await app.add_router()
        truth = replica._scheduler.pool.prefix_hashes().keys()
        for router in early, late:
            seen = router.serving[0].prefix_index
            await until(lambda seen=seen: seen._cached.keys() == truth)
            assert len(seen) == len(truth)
            assert seen.share(prefix_hashes(prompts[0], 4, "")) == 0
            assert seen.share(prefix_hashes(prompts[-1], 4, "")) > 0.8
            assert seen.share(prefix_hashes(prompts[-1], 4, "another salt")) == 0

    asyncio.run(scenario())


def test_a_prefix_index_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(prefix_index, "MOST_HASHES", 10)
    seen = PrefixIndex()
    for prefix_hash in range(100):
        seen.follow({prefix_hash: True})
        seen.expect([0])
        seen.stop_expecting([0])
    assert len(seen) == 10
    assert [prefix_hash for prefix_hash in (0, 1, 99) if seen.share({prefix_hash: 1.0})] == [0, 99]


def test_a_long_prompt_has_few_prefix_hashes_and_every_prefix_is_near_one():
    shares = list(prefix_hashes(range(131_072), 16, "").values())
    assert len(shares) < 200
    assert all(longer - shorter <= max(shorter / 16, 16 / 131_072) for shorter, longer in pairwise(shares))


@pytest.mark.usefixtures("quick_beats")
def test_routers_share_the_queue_and_the_metrics_and_one_that_goes_frees_its_part(rig):
    async def scenario():
        app = Application(rig, max_num_seqs=2, max_waiting_requests=1)
        one, other = await app.start(2), await app.add_router()
        runs = start_all(rig, app, one, [[7] * 100] * 6)
        await until(lambda: sum(link.others for link in other.serving) == len(runs))
        assert loads(app) == [3, 3]
        with pytest.raises(QueueFull), other.admission.holding(1):
            pass
        other.refused("queue_full")
        assert await metric(other, "requests_refused_total", reason="queue_full") == 1
        assert await metric(one, "requests_refused_total") == 1
        for link in one.serving:
            link.channel.close()
        await until(lambda: not any(link.others for link in other.serving))
        assert await metric(other, "kv_cache_usage_perc") == 0

    asyncio.run(scenario())
