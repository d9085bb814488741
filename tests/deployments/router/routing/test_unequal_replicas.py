"""An answer moves only to a replica that gives the same bits, or its reply says that it did not."""

import asyncio
import dataclasses

import pytest

from deployments.router.backend import Unavailable
from deployments.scheduler.replica import WorkerLost
from engine.errors import RequestError
from engine.protocol import Finish, ReplicaFingerprint
from test_support.api import chunks_of, tokens_of
from test_support.fleet import Application, outputs_of, until

OWN = ReplicaFingerprint(frozenset({"weights"}), ("avx512_bf16",))
OTHER_PROCESSOR = OWN._replace(arithmetic=("avx2",))
OTHER_WEIGHTS = OWN._replace(weights=frozenset({"overwritten"}))


def fail_over(rig, others, deadly_step=5):
    """The outputs of a request whose replica dies, and the fingerprint of the one that took it up."""
    fingerprints = [OWN, *others, others[0]]  # the last is the replacement's

    def new_worker():
        worker = rig.worker()
        worker.capacity = dataclasses.replace(worker.capacity, fingerprint=fingerprints.pop(0))
        return worker

    def die_once(step):
        if step.number >= deadly_step and not app.deaths:
            raise WorkerLost("It died.")

    async def scenario():
        router = await app.start(1)
        (first,) = app.replicas.values()
        first.awake.clear()
        run = asyncio.create_task(outputs_of(router, rig.request(max_tokens=20, ignore_eos=True)))
        await until(lambda: router.serving[0].own)
        for _ in others:
            app.add_replica()
        await until(lambda: len(router.serving) == 1 + len(others))
        first.awake.set()
        outputs = await run
        (heir,) = [replica for replica in app.replicas if replica._metrics.total("request_failovers_total")]
        return outputs, app.replicas[heir].worker.capacity.fingerprint

    app = Application(rig, new_worker)
    app.before_step = die_once
    return asyncio.run(scenario())


@pytest.mark.parametrize("unequal", [OTHER_PROCESSOR, OTHER_WEIGHTS])
def test_the_one_equal_replica_is_chosen(rig, unequal):
    for _ in range(3):  # chance decides among those that fit
        outputs, heir = fail_over(rig, [unequal, unequal, OWN, unequal, unequal])
        assert heir == OWN
        assert all(output.reproducible for output in outputs)


def test_on_another_processor_the_answer_goes_on_and_says_so(rig):
    outputs, heir = fail_over(rig, [OTHER_WEIGHTS, OTHER_PROCESSOR])
    assert heir == OTHER_PROCESSOR
    assert sum(len(output.tokens) for output in outputs) == 20
    assert (outputs[0].reproducible, outputs[-1].reproducible) == (True, False)


def test_no_answer_mixes_two_sets_of_weights(rig):
    with pytest.raises(Unavailable, match="different weights"):
        fail_over(rig, [OTHER_WEIGHTS])


def test_a_request_without_a_token_yet_may_go_anywhere(rig):
    outputs, heir = fail_over(rig, [OTHER_WEIGHTS], deadly_step=0)
    assert heir == OTHER_WEIGHTS
    assert all(output.reproducible for output in outputs)


@pytest.mark.parametrize("reproducible", [True, False])
def test_the_reply_and_the_streams_later_chunks_say_it(api, reproducible):
    last = {"tokens": tokens_of("b"), "finish": Finish("length"), "reproducible": reproducible}
    api.backend.play({"tokens": tokens_of("a")}, last)
    said = None if reproducible else False
    assert api.complete().json().get("reproducible") is said
    assert [chunk.get("reproducible") for chunk in chunks_of(api.complete(stream=True))] == [None, said]


def test_a_request_goes_where_its_context_fits(rig):
    lengths = [100, 40]

    async def scenario():
        router = await Application(rig, lambda: rig.worker(max_model_len=lengths.pop())).start(2)
        assert router.max_model_len == 40
        requests = [rig.request([5 + i] * 30, str(i), max_tokens=30, ignore_eos=True) for i in range(4)]
        for outputs in await asyncio.gather(*(outputs_of(router, request) for request in requests)):
            assert sum(len(output.tokens) for output in outputs) == 30
        with pytest.raises(RequestError, match="maximum context length is 100 tokens"):
            await outputs_of(router, rig.request([5] * 100))

    asyncio.run(scenario())
