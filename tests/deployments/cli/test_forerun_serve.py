"""One live `forerun serve`, through the real `openai` client. The last test stops it."""

import contextlib
import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import httpx
import openai
import psutil
import pydantic
import pytest

from test_support.models import write_tiny_model
from test_support.server import forerun_serve, wait_until
from test_support.streams import check_unread_stream_pauses

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

STEP_TIMEOUT = 10
# On a busy machine Ray's agents start too late for their raylet. Here they would never start.
STUCK_AGENTS = """
import signal, sys
if any(word.endswith(("/agent.py", "/agent/main.py")) for word in sys.orig_argv):
    signal.pause()
"""
HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"model": "tiny", "prompt": "Hello", "max_tokens": 16_000, "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Started in a folder whose `engine` is not ours, on a model given by a relative path, behind a proxy."""
    folder = tmp_path_factory.mktemp("elsewhere")
    write_tiny_model(folder / "tiny", max_position_embeddings=16_384)
    (folder / "engine.py").write_text("raise ImportError('the working folder is on the import path')")
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(STUCK_AGENTS)
    flags = ["--seed", "1234", "--trust-remote-code", "--speculative-model=[ngram]", "--num_speculative_tokens=5"]
    flags += ["--ngram-prompt-lookup-min=2", f"--step-timeout={STEP_TIMEOUT}", "--kv-cache-memory-bytes=16M"]
    flags += ["--max-waiting-requests=16"]
    with contextlib.ExitStack() as stack:
        dead_end = stack.enter_context(socket.socket())  # bound, but not listening
        dead_end.bind(("127.0.0.1", 0))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("grpc_proxy", f"http://127.0.0.1:{dead_end.getsockname()[1]}")
            patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
            server = stack.enter_context(forerun_serve("tiny", *flags, cwd=folder))
        wait_until(lambda: "is ready" in server.output or server.process.poll() is not None, 400)
        yield server


@contextlib.contextmanager
def frozen_worker(server):
    """To everyone else this is a step that takes long."""
    worker = server.process_titled("WorkerActor")
    worker.suspend()
    try:
        yield worker
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()


def complete(server, **fields):
    fields = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
    return server.openai.completions.create(model="tiny", prompt=fields.pop("prompt"), extra_body=fields)


def test_it_serves_as_soon_as_it_says_so_and_the_terminal_has_only_its_own_lines(server):
    assert server.health() == 200
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    wait_until(lambda: "KV cache" in server.output)  # from the worker
    lines = server.output.splitlines()
    lines.remove(f"forerun is ready at {server.url}")
    assert "--trust-remote-code changes nothing" in lines[0]
    assert [line for line in lines if line[8:14] != " INFO "] == []


def test_a_first_seeded_request_for_which_lookup_proposes_nothing_is_answered(server):
    reply = complete(server, prompt="Hi", max_tokens=2, temperature=1, seed=7)
    plain = complete(server, prompt="Hi", max_tokens=2, temperature=1, seed=7, num_speculative_tokens=0)
    assert reply.metrics["speculative_decoding"]["num_draft_tokens"] == 0
    assert reply.usage.completion_tokens == 2
    assert reply.choices == plain.choices


def test_an_unseeded_request_gets_the_first_seed_that_the_flag_gives(server):
    """No test before it sends one."""
    unseeded = complete(server, temperature=1)
    assert unseeded.choices == complete(server, temperature=1, seed=random.Random(1234).getrandbits(63)).choices


def test_a_stream_joins_to_the_whole_reply(server):
    request = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 40, "seed": 3, "n": 2}
    whole = server.openai.chat.completions.create(**request)
    *chunks, last = server.openai.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        deltas = [part.delta.content for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(filter(None, deltas)) == choice.message.content
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_parse_returns_the_model_that_was_asked_for(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]
        sure: bool

    compiled = server.metric("grammar_compile_seconds_count")
    reply = server.openai.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, max_tokens=200)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    wait_until(lambda: server.metric("grammar_compile_seconds_count") == compiled + 1)


def test_of_the_driver_and_the_actors_only_the_worker_has_loaded_torch(server):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    assert has_torch(server.process_titled("WorkerActor"))
    others = psutil.Process(server.process.pid), server.process_titled(":Router"), server.process_titled(":Scheduler")
    assert [process.cmdline() for process in others if has_torch(process)] == []


def test_the_actors_have_the_priority_of_the_command(server):
    assert {process.nice() for process in server.processes_titled("ray::")} == {psutil.Process().nice()}


def test_a_bad_request_is_a_400_that_names_the_field(server):
    with pytest.raises(openai.BadRequestError) as error:
        complete(server, top_p=7)
    assert error.value.param == "top_p"


def test_many_more_requests_than_serves_default_run_at_once(server):
    alone = complete(server, max_tokens=30).choices
    with ThreadPoolExecutor(24) as pool:
        with frozen_worker(server):
            replies = [pool.submit(complete, server, max_tokens=30) for _ in range(24)]
            wait_until(lambda: server.held() == 24)
        assert all(reply.result().choices == alone for reply in replies)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_blocks_without_waiting_for_a_step(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    body = json.dumps(LONG | {"stream": stream, "ignore_eos": True, "n": 2})
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: server.metric("num_requests_running") == 2)
        with frozen_worker(server):
            assert server.metric("kv_cache_usage_perc") > 0
            client.close()
            wait_until(lambda: server.held() == 0, STEP_TIMEOUT / 2)
            assert server.metric("kv_cache_usage_perc") == 0
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 2
    assert complete(server).usage.completion_tokens == 8


def test_health_is_green_during_a_long_step(server):
    with ThreadPoolExecutor(1) as pool:
        with frozen_worker(server):
            reply = pool.submit(complete, server, prompt=[5] * 2000)
            wait_until(lambda: server.held() == 1)
            time.sleep(2.5)  # longer than the period of Serve's health check
            assert server.health() == 200
        assert reply.result().usage.prompt_tokens == 2000


def test_only_the_port_of_the_api_and_those_behind_a_token_are_open(server):
    (raylet,) = [process for process in server.processes() if process.name() == "raylet"]
    environment = raylet.environ()
    assert environment["RAY_AUTH_MODE"] == "token"
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
    for process in server.processes():
        listening = [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        on_all_addresses = [ip for ip in listening if not ip.endswith("127.0.0.1")]
        assert len(on_all_addresses) <= ("ServeReplica" in " ".join(process.cmdline())), process.cmdline()


def test_a_request_beyond_the_queue_is_a_429_and_the_others_are_answered(server):
    with ThreadPoolExecutor(1) as pool:
        with frozen_worker(server):
            reply = pool.submit(complete, server, prompt=["a", "b"], n=40)
            wait_until(lambda: server.held() == 80)
            with pytest.raises(openai.RateLimitError) as error:
                complete(server)
        assert len(reply.result().choices) == 80
    assert error.value.response.headers["retry-after"] == "1"
    assert server.metric("requests_refused_total", reason="queue_full") == 1


def test_a_stream_that_is_not_read_stops_being_generated_until_it_is_read(server):
    check_unread_stream_pauses(server)


def test_a_worker_that_hangs_while_idle_turns_health_red_and_requests_wait_for_its_replacement(server):
    before = complete(server).choices
    with frozen_worker(server) as worker:
        wait_until(lambda: server.health() == 503, 3 * STEP_TIMEOUT)
        assert complete(server).choices == before
        assert worker not in server.processes()
    assert "--step-timeout" in server.output
    assert server.health() == 200


def test_sigterm_lets_open_requests_finish_and_leaves_no_process_and_no_folder(server):
    (raylet,) = [process for process in server.processes() if process.name() == "raylet"]
    folder = Path(raylet.environ()["RAY_TMPDIR"])
    expected = complete(server).choices
    with ThreadPoolExecutor(1) as pool:
        with frozen_worker(server):
            reply = pool.submit(complete, server)
            wait_until(lambda: server.held() == 1)
            os.killpg(server.process.pid, signal.SIGTERM)  # as `timeout` and many supervisors do
            wait_until(lambda: server.health() == 503)
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                complete(server)
        assert reply.result().choices == expected
    assert server.wait_exit() == 0
    assert server.processes() == []
    assert not folder.exists()
