"""A context that does not fit in memory."""

from dataclasses import replace

import pytest

from engine.config import Config
from engine.errors import StartupError
from engine.local import LocalEngine
from engine.model.cache import block_bytes
from engine.resolve import resolve
from engine.worker.gpu_memory import SLACK_BYTES, fit_blocks
from engine.worker.startup import start_worker
from forerun_kernels.host import HostPlatform
from forerun_kernels.protocol import MemoryUsage
from test_support.engine import Answer
from test_support.models import write_tiny_model


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Of a model of a million tokens, on a machine with memory for 5,000 and as much to spare."""
    config = Config(str(write_tiny_model(tmp_path, max_position_embeddings=10**6)))
    free = 2 * block_bytes(resolve(config).target, 5000)
    monkeypatch.setattr(HostPlatform, "free_bytes", lambda _: free)
    return config


def test_by_default_the_longest_that_fits_is_served_and_the_log_says_so(config, caplog, rig):
    worker = start_worker(resolve(config), threads=1)
    assert worker.capacity.max_model_len == 4096
    assert "Contexts are limited to 4,096 tokens: the model's 1,000,000 do not fit." in caplog.text
    answer = Answer.of(LocalEngine(worker).run([rig.request([5] * 4090, ignore_eos=True)])["r"])
    assert (len(answer.tokens), answer.finish.reason) == (6, "length")


def test_one_that_was_asked_for_is_an_error(config, caplog):
    with pytest.raises(StartupError, match=r"free memory .* 20000 tokens .* lower --max-model-len"):
        start_worker(resolve(replace(config, max_model_len=20_000)), threads=1)
    assert start_worker(resolve(replace(config, max_model_len=9000)), threads=1).capacity.max_model_len == 9000
    assert "limited" not in caplog.text


def test_a_cache_whose_size_a_flag_gives_sets_the_context_too(config, caplog):
    assert start_worker(resolve(replace(config, num_gpu_blocks_override=10)), threads=1).capacity.max_model_len == 161
    assert "limited to 161 tokens" in caplog.text


def test_so_does_what_a_gpu_has_left(config):
    plan = resolve(replace(config, gpu_memory_utilization=1.0))
    total = SLACK_BYTES + block_bytes(plan.target, 16 * 101)
    assert fit_blocks(plan, MemoryUsage(total, total, 0)) == 100
    with pytest.raises(StartupError, match="lower --max-model-len"):
        fit_blocks(resolve(replace(plan.config, max_model_len=2000)), MemoryUsage(total, total, 0))
