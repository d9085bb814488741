"""The application under Ray's own `serve run`, from the builder and from the YAML file."""

import json
import os
import signal
import socket
from collections import Counter
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from test_support.models import write_tiny_model
from test_support.server import START_SECONDS, free_port, serve_run, total, wait_until
from test_support.streams import check_unread_stream_pauses

ROOT = Path(__file__).parents[2]
KEY = "a-key-for-no-log"
SERVES_PORT = 8000  # a builder cannot choose another


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("elsewhere") / "tiny", max_position_embeddings=4096)


@pytest.fixture(scope="module")
def from_yaml(model, tmp_path_factory):
    """From the checkout's root. Its tests come in order, and the last two break it."""
    port, tmp_path = free_port(), tmp_path_factory.mktemp("config")
    config = yaml.safe_load((ROOT / "deployments/serve.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {"model": str(model), "served_model_name": "tiny", "max_num_seqs": 2}
    config["applications"][0]["args"]["api_key"] = KEY
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with serve_run(tmp_path / "serve.yaml", port=port, cwd=ROOT) as server:
        server.openai.api_key = KEY
        yield server


def chat(server, **fields):
    messages = [{"role": "user", "content": "Hello"}]
    return server.openai.chat.completions.create(model="tiny", messages=messages, **{"max_tokens": 5} | fields)


def test_probes_get_a_503_while_the_model_loads_and_the_log_says_when_it_is_ready(from_yaml):
    (worker,) = wait_until(lambda: from_yaml.is_running() and from_yaml.processes_titled("WorkerActor"), START_SECONDS)
    worker.suspend()  # it has yet to import torch
    try:
        assert from_yaml.health() == 503
        assert "Ready to serve" not in from_yaml.output
    finally:
        worker.resume()
    wait_until(lambda: "Ready to serve tiny." in from_yaml.output, START_SECONDS)
    assert from_yaml.health() == 200


def test_the_yaml_file_serves_the_openai_client(from_yaml):
    assert list(chat(from_yaml.wait_ready(), stream=True))[-1].choices[0].finish_reason in ("stop", "length")
    assert from_yaml.process_titled("WorkerActor").nice() == psutil.Process().nice()


def test_a_key_in_the_yaml_file_is_wanted_and_reaches_no_log(from_yaml):
    assert from_yaml.wait_ready().http.get("/v1/models").status_code == 401
    folder = Path(psutil.Process(from_yaml.process.pid).environ()["RAY_TMPDIR"], "ray/session_latest/logs")
    logs = [path for path in folder.rglob("*") if path.is_file()]
    assert any("build_forerun" in path.name for path in logs)
    assert [path for path in logs if KEY.encode() in path.read_bytes()] == []
    assert KEY not in from_yaml.output
    assert "may have logged" not in from_yaml.output


@pytest.mark.parametrize("title", [":Router", "ProxyActor"])
def test_a_stream_breaks_with_its_router_or_the_proxy_and_the_replacement_serves(from_yaml, title):
    expected = chat(from_yaml.wait_ready(), temperature=0).choices
    worker = from_yaml.process_titled("WorkerActor")
    chunks = chat(from_yaml, stream=True, max_tokens=4000, extra_body={"ignore_eos": True})
    next(chunks)
    worker.suspend()
    from_yaml.process_titled(title).kill()
    worker.resume()
    with pytest.raises((httpx.TransportError, openai.APIConnectionError)):
        list(chunks)
    assert chat(from_yaml.wait_ready(), temperature=0).choices == expected
    wait_until(lambda: from_yaml.held() == 0)


@pytest.fixture(scope="module")
def server(model):
    """From the builder, in another folder, with the target as its own draft."""
    try:
        socket.create_server(("127.0.0.1", SERVES_PORT)).close()
    except OSError:
        pytest.skip(f"port {SERVES_PORT} is in use")
    speculation = {"method": "draft_model", "model": "tiny", "quantization": "none", "adaptive": False}
    keys = ["model=tiny", f"speculative_config={json.dumps(speculation)}", "num_speculative_tokens=4"]
    keys += ["metrics_prefix=vllm", "num_gpu_blocks_override=4096"]
    with serve_run("deployments.app:build", *keys, port=SERVES_PORT, cwd=model.parent) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def replies(server):
    """Ends at every offset of a draft, a prompt that is cached, several choices, and a request without drafts."""
    requests = [{"max_tokens": count} for count in range(1, 13)]
    requests += [{"max_tokens": 20, "temperature": 1, "seed": 1}, {"max_tokens": 9, "num_speculative_tokens": 0}]
    requests += [{"max_tokens": 11, "temperature": 1, "seed": 2, "n": 3, "prompt": "Hello"}]
    shared = {"model": "tiny", "prompt": list(range(10, 60)), "temperature": 0, "ignore_eos": True}
    return [server.http.post("/v1/completions", json=shared | own).raise_for_status().json() for own in requests]


def test_the_target_accepts_every_token_that_it_drafted_itself(replies):
    figures = [reply["metrics"]["speculative_decoding"] for reply in replies]
    assert sum(each["num_draft_tokens"] for each in figures) > 50
    assert all(each["num_accepted_draft_tokens"] == each["num_draft_tokens"] for each in figures)


def test_counters_equal_a_recount_from_the_replies(server, replies):
    recount = Counter()
    for reply in replies:
        usage, speculation = reply["usage"], reply["metrics"]["speculative_decoding"]
        choices = len(reply["choices"])
        recount.update(
            prompt_tokens_total=usage["prompt_tokens"],
            generation_tokens_total=usage["completion_tokens"],
            prefix_cache_hits_total=usage["prompt_tokens_details"]["cached_tokens"],
            spec_decode_num_drafts_total=speculation["num_spec_steps"],
            spec_decode_num_draft_tokens_total=speculation["num_draft_tokens"],
            spec_decode_num_accepted_tokens_total=speculation["num_accepted_draft_tokens"],
            spec_decode_num_accepted_tokens_per_pos_total=speculation["num_accepted_draft_tokens"],
            request_success_total=choices,
            time_to_first_token_seconds_count=choices,
            request_queue_time_seconds_count=choices,
            e2e_request_latency_seconds_count=choices,
            inter_token_latency_seconds_count=usage["completion_tokens"] - choices,
        )
    samples = server.samples()
    assert all(recount.values())
    assert {name: total(samples, name) for name in recount} == recount
    assert all(sample.name.startswith("vllm:") and sample.labels["model_name"] == "tiny" for sample in samples)


def test_the_builder_serves_the_openai_client_without_torch_in_the_driver(server):
    assert chat(server).choices[0].finish_reason in ("stop", "length")
    assert not any("libtorch" in mapping.path for mapping in psutil.Process(server.process.pid).memory_maps())


def test_a_reply_larger_than_grpcs_limit_arrives_through_the_proxy(server):
    request = {"model": "tiny", "prompt": [[5, 6] * 500] * 16, "max_tokens": 1, "echo": True, "logprobs": 20}
    response = server.http.post("/v1/completions", json=request).raise_for_status()
    assert len(response.content) > 4 * 2**20
    assert len(response.json()["choices"]) == 16


def test_a_stream_that_is_not_read_pauses_behind_the_proxy_too(server):
    check_unread_stream_pauses(server)


def test_sigterm_lets_a_stream_finish_and_ends_without_an_abort(server):
    chunks = chat(server, stream=True, max_tokens=300, extra_body={"ignore_eos": True})
    next(chunks)
    worker = server.process_titled("WorkerActor")
    worker.suspend()
    os.killpg(server.process.pid, signal.SIGTERM)
    wait_until(lambda: server.health() != 200 or server.process.poll() is not None)
    worker.resume()
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert server.wait_exit() == 0
    assert "SIGTERM received" not in server.output
    wait_until(lambda: server.processes() == [])
