import logging
from dataclasses import replace

import pytest
import torch

from engine.config import SpeculativeConfig
from engine.errors import StartupError
from engine.local import LocalEngine
from engine.model.cache import block_bytes
from engine.resolve import resolve
from engine.worker import loading, startup
from engine.worker.gpu_memory import SLACK_BYTES, fit_blocks, step_rows
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.cuda import CudaPlatform
from forerun_kernels.protocol import MemoryUsage
from test_support.engine import Answer, drafted

GIB = 1 << 30


def planned(rig, **settings):
    return replace(rig.plan, config=replace(rig.plan.config, **settings))


def each_block(plan):
    return block_bytes(plan.target, 16) + block_bytes(plan.draft.model, 16)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The CPU's kernels behind the GPU's start-up: 100 MiB stay taken, and 20 more were at the peak."""
    free = iter([GIB])
    readings = {
        "mem_get_info": lambda: (next(free, GIB - (100 << 20)), GIB),
        "max_memory_reserved": lambda: 90 << 20,
        "memory_reserved": lambda: 70 << 20,
        "reset_peak_memory_stats": lambda: None,
        "synchronize": lambda: None,
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)
    monkeypatch.setattr(CpuKernels, "platform", CudaPlatform())


@pytest.mark.parametrize(("share", "available", "allowed"), [(0.9, 79, 72), (0.5, 79, 40), (0.9, 30, 30)])
def test_the_cache_takes_all_that_the_share_and_the_free_memory_leave(rig, share, available, allowed):
    plan = planned(rig, gpu_memory_utilization=share)
    with_spare = fit_blocks(plan, MemoryUsage(80 * GIB, available * GIB, 17 * GIB)) + 1
    assert 0 <= (allowed - 17) * GIB - SLACK_BYTES - with_spare * each_block(plan) < each_block(plan)


def test_a_size_given_by_a_flag_wins_over_the_share(rig):
    plan = planned(rig, gpu_memory_utilization=0.1, num_gpu_blocks_override=77)
    assert fit_blocks(plan, MemoryUsage(80 * GIB, 79 * GIB, 17 * GIB)) == 77


@pytest.mark.parametrize(
    ("settings", "available", "said"),
    [
        ({"gpu_memory_utilization": 0.2}, 79, r"use 16.00 GiB .* take 17.50 GiB .* raise --gpu-memory-utilization\."),
        ({}, 17, r"use 17.00 GiB of the GPU's 80.00 GiB.* 512 tokens .* lower --max-model-len .* free some"),
        ({"kv_cache_memory_bytes": 70 * GIB}, 79, r"needs 70.00 GiB; lower --kv-cache-memory-bytes"),
        ({"num_gpu_blocks_override": 10**9}, 79, r"lower --num-gpu-blocks-override"),
    ],
)
def test_too_little_memory_gives_the_numbers_and_the_flags(rig, settings, available, said):
    with pytest.raises(StartupError, match=said):
        fit_blocks(planned(rig, **settings), MemoryUsage(80 * GIB, available * GIB, 17 * GIB))


@pytest.mark.parametrize(("asked", "rows"), [(100, 100), (2048, 2048), (131_072, 4096)])
def test_a_steps_logits_are_bounded_whatever_the_token_budget(rig, asked, rows):
    plan = planned(rig, max_num_batched_tokens=asked)
    assert step_rows(replace(plan, target=replace(plan.target, vocab=131_072))) == rows


@pytest.mark.usefixtures("pretend_gpu")
def test_a_worker_sized_by_its_rehearsal_answers_as_any_other(rig):
    speculation = replace(rig.plan.config.speculative_config, adaptive=False, num_speculative_tokens=4)
    plan = planned(rig, kernels="cpu", gpu_memory_utilization=0.625, speculative_config=speculation)
    worker = startup.start_worker(plan)
    assert worker.capacity.blocks == ((640 - 120 << 20) - SLACK_BYTES) // each_block(plan) - 1
    requests = [rig.request(id=str(seed), temperature=1.0, seed=seed) for seed in range(3)]
    outputs = LocalEngine(worker).run(requests)
    for request in requests:
        assert drafted(outputs[request.id])
        assert Answer.of(outputs[request.id]) == rig.plain(request)


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize(("method", "said"), [("auto", "no self draft, as on a GPU"), ("self", "the self draft (int4")])
def test_a_gpu_has_a_self_draft_only_when_asked(rig, caplog, method, said):
    plan = planned(rig, kernels="cpu", num_gpu_blocks_override=64, speculative_config=SpeculativeConfig(method))
    with caplog.at_level(logging.INFO, "forerun"):
        startup.start_worker(resolve(plan.config))
    assert said in caplog.text


@pytest.mark.usefixtures("pretend_gpu")
def test_weights_that_do_not_fit_are_a_sentence(rig, monkeypatch):
    def overflow(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "load_target", overflow)
    with pytest.raises(StartupError, match=r"ran out of memory .* 0.07 GiB of its 1.00 GiB .* smaller model"):
        startup.start_worker(planned(rig, kernels="cpu"))
