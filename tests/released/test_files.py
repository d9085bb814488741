"""Files that were written for a release still mean the same. Those in `files/` are never edited."""

import pkgutil
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from deployments.cli.bench.workloads import read_requests
from deployments.settings.flags import Launch
from deployments.settings.reading import read_flags, read_keys
from engine.config import Config, SpeculativeConfig

FILES = Path(__file__).with_name("files")
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.fixture(params=["utf-8", "utf-8-sig", "utf-16"])
def saved(request, tmp_path):
    def save(name):
        (tmp_path / name).write_text((FILES / name).read_text("utf-8"), request.param, newline="\r\n")
        return tmp_path / name

    return save


def test_a_config_file(saved):
    config, launch = read_flags({"config": str(saved("config.yaml"))})
    assert launch == Launch("0.0.0.0", 8080)
    assert config == Config(
        LARGE,
        served_model_name=("main", "alias"),
        max_model_len=4096,
        tensor_parallel_size=2,
        enable_prefix_caching=False,
        rope_scaling={"rope_type": "yarn", "factor": 4.0},
        speculative_config=SpeculativeConfig(model=SMALL, num_speculative_tokens=5, prompt_lookup_max=8),
    )


def test_a_bench_file(saved):
    assert [episode.body for episode in read_requests(saved("requests.jsonl"))] == [
        {"messages": [{"role": "user", "content": "Why is the sea salty?"}], "max_tokens": 200},
        {"prompt": "def median(values):", "max_tokens": 80, "temperature": 0.7},
        {"prompt": "Grüß dich"},
    ]


def test_a_serve_file():
    (application,) = ServeDeploySchema(**yaml.safe_load((FILES / "serve.yaml").read_bytes())).applications
    assert read_keys(application.args) == Config(SMALL, max_num_seqs=32, speculative_config=SpeculativeConfig("ngram"))
    policy = application.deployments[1].autoscaling_config["policy"]["policy_function"]
    assert all(callable(pkgutil.resolve_name(name)) for name in (application.import_path, policy))
