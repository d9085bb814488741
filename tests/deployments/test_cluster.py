"""One real cluster of a head and two worker nodes, which scales, is redeployed and then loses its parts, in order."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.soak.clients import QUICK_MIX
from benchmarks.soak.run import soak
from deployments.scaling import POLICY
from test_support import streams
from test_support.cluster import cluster as start_cluster
from test_support.models import write_tiny_model
from test_support.server import wait_until

BODIES = streams.bodies(max_tokens=600)  # enough to outlast the start of the slowest
SHORT = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
KEYS = {"served_model_name": "tiny", "kv_cache_memory_bytes": "64M", "step_timeout": 6, "speculative_model": "ngram"}
KEYS["seed"] = 1234


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [str(write_tiny_model(folder / str(seed), seed=seed, max_position_embeddings=4096)) for seed in (0, 1)]


@pytest.fixture(scope="module")
def cluster(models):
    scaling = {
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 4,
        "policy": {"policy_function": POLICY},
    }
    scaling |= {"look_back_period_s": 2, "metrics_interval_s": 1, "upscale_delay_s": 0, "downscale_delay_s": 3}
    with start_cluster() as cluster:
        impatient = {"name": "Scheduler", "autoscaling_config": scaling}
        cluster.deploy(KEYS | {"model": models[0], "max_replicas": 2}, [impatient])
        cluster.wait_for_replicas(1)
        yield cluster


def answers(streamed):
    return [(each.texts, each.tokens) for each in streamed]


@contextlib.contextmanager
def steady_client(server, body):
    """Yields the texts that it has got so far. Any error fails the block."""
    texts, done = [], threading.Event()

    def keep_asking():
        while not done.wait(0.2):
            reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
            texts.append(reply["choices"][0]["text"])

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield texts
        finally:
            done.set()
            asking.result()


def test_replicas_follow_the_load_up_and_down_and_no_request_notices(cluster):
    with steady_client(cluster.server, SHORT) as light:
        with steady_client(cluster.server, SHORT | {"n": 16, "max_tokens": 300}) as heavy:
            cluster.wait_for_replicas(2)
        cluster.wait_for_replicas(1)
    assert len(set(light)) == len(set(heavy)) == 1
    assert cluster.server.metric("request_failovers_total") == 0


def test_a_redeployment_to_another_model_loses_no_request_and_mixes_no_answer(cluster, models):
    server, old, long = cluster.server, cluster.replicas(), SHORT | {"max_tokens": 2000, "num_speculative_tokens": 0}
    expected = streams.stream(server, long)
    worker = server.process_titled("WorkerActor")

    def only_the_new_model_answers():
        """Meanwhile the worker crawls, so that the stream outlasts it, as a long answer of a real model would."""
        worker.suspend()
        time.sleep(0.5)
        worker.resume()
        return len(texts) > 10 and texts[0] not in texts[-10:]

    def redeploy():
        wait_until(lambda: texts)
        cluster.deploy(KEYS | {"model": models[1], "data_parallel_size": 2}, [{"name": "Router", "num_replicas": 2}])
        wait_until(only_the_new_model_answers, 400, pause=0.01)

    with steady_client(server, SHORT) as texts:
        assert answers(streams.stream_all(server, [long], redeploy)) == answers([expected])
        cluster.wait_for_replicas(2, but=old)
    assert len(set(texts)) == 2


def test_two_routers_with_one_seed_repeat_no_unseeded_answer(cluster):
    wait_until(lambda: len(cluster.server.processes_titled(":Router")) == 2)
    body = SHORT | {"temperature": 2, "return_token_ids": True}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: cluster.server.http.post("/v1/completions", json=body).json(), range(48))
    assert len({tuple(reply["choices"][0]["token_ids"]) for reply in replies}) == 48


def test_a_short_soak(cluster):
    outcome = soak(cluster.server, QUICK_MIX, seconds=12, kill_every=12)
    assert outcome.failures == []
    assert outcome.kills == 1
    assert len(outcome.visits) == len(QUICK_MIX)


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return answers(streams.stream_all(cluster.server, BODIES))


@pytest.mark.parametrize("fault", list(streams.faults(None)))
def test_sixteen_streams_end_with_the_text_of_an_undisturbed_run(cluster, undisturbed, fault):
    cluster.wait_for_replicas(2)
    wait_until(lambda: len(cluster.server.processes_titled(":Scheduler")) == 2)
    wait_until(lambda: all(len(cluster.replicas()) == 2 for _ in range(10)))  # whichever router answers
    server, before = cluster.server, cluster.server.samples()
    assert answers(streams.stream_all(server, BODIES, streams.faults(cluster)[fault]())) == undisturbed
    failovers = [sample for sample in server.samples() if "failovers" in sample.name and sample not in before]
    assert any(sample.value for sample in failovers)
    assert server.metric("kv_cache_usage_perc") == 0
