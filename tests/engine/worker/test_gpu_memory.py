import logging
from dataclasses import replace

import pytest
import torch

from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.local import LocalEngine
from engine.model.cache import block_bytes
from engine.resolve import resolve
from engine.worker import loading, startup
from engine.worker.gpu_memory import SLACK_BYTES, fit_blocks, step_rows
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.protocol import MemoryUsage
from test_support.dflash import write_tiny_dflash
from test_support.eagle import write_tiny_head
from test_support.engine import Answer, drafted
from test_support.models import write_tiny_model
from test_support.mtp import write_with_head

GIB = 1 << 30


def planned(rig, **settings):
    return replace(rig.plan, config=replace(rig.plan.config, **settings))


def each_block(plan):
    return block_bytes(plan.target, 16) + block_bytes(plan.draft.model, 16)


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


@pytest.mark.usefixtures("pretend_gpu")
@pytest.mark.parametrize("write_head", [write_tiny_head, write_tiny_dflash, None], ids=["eagle3", "dflash", "mtp"])
def test_the_rehearsal_has_a_head_guess_for_every_request_that_may_run(tmp_path, monkeypatch, write_head):
    if write_head:
        target = write_tiny_model(tmp_path / "target", num_hidden_layers=8)
        speculation = SpeculativeConfig(model=str(write_head(tmp_path / "head", target)))
    else:
        target, speculation = write_with_head(tmp_path), SpeculativeConfig("mtp")
    sampled, sample = [], CpuKernels.sample
    monkeypatch.setattr(CpuKernels, "sample", lambda *each: sampled.append(len(each[1])) or sample(*each))
    monkeypatch.setattr(startup.self_test, "check_device", lambda *_: None)
    limits = {"max_num_seqs": 7, "max_num_batched_tokens": 100, "max_model_len": 64, "num_gpu_blocks_override": 8}
    startup.start_worker(resolve(Config(str(target), kernels="cpu", speculative_config=speculation, **limits)))
    step, guess = sampled
    assert (step, guess % 7) == (100, 0)  # DFlash has several rows for each
