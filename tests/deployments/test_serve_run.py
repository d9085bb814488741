"""The application under Ray's own `serve run`, from the builder and from the YAML file."""

import json
import socket
from collections import Counter
from pathlib import Path

import pytest
import yaml

from test_support.models import write_tiny_model
from test_support.server import free_port, serve_run, total
from test_support.streams import check_unread_stream_pauses

ROOT = Path(__file__).parents[2]
SERVES_PORT = 8000  # a builder cannot choose another


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("elsewhere") / "tiny", max_position_embeddings=4096)


def test_the_yaml_file_serves_from_the_checkouts_root(model, tmp_path):
    port = free_port()
    config = yaml.safe_load((ROOT / "deployments/serve.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {"model": str(model), "served_model_name": "tiny", "max_num_seqs": 2}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with serve_run(tmp_path / "serve.yaml", port=port, cwd=ROOT) as server:
        chunks = server.wait_ready().openai.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "Hello"}], max_tokens=5, stream=True
        )
        assert list(chunks)[-1].choices[0].finish_reason in ("stop", "length")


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


def test_a_reply_larger_than_grpcs_limit_arrives_through_the_proxy(server):
    request = {"model": "tiny", "prompt": [[5, 6] * 500] * 16, "max_tokens": 1, "echo": True, "logprobs": 20}
    response = server.http.post("/v1/completions", json=request).raise_for_status()
    assert len(response.content) > 4 * 2**20
    assert len(response.json()["choices"]) == 16


def test_a_stream_that_is_not_read_pauses_behind_the_proxy_too(server):
    check_unread_stream_pauses(server)
