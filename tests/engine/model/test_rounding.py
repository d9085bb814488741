"""--quantization int8 and int4."""

import logging
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from engine.config import Config
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Span
from engine.model.inputs import StateUse
from engine.model.rounding.calibration import Calibration, sample_tokens
from engine.model.rounding.columns import plan_columns
from engine.model.rounding.target import load_target
from engine.model.weights import load_weights
from engine.resolve import resolve
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.reference import ReferenceKernels
from test_support.families import MODELS, oracle_logprobs, write_family
from test_support.models import OUTLIERS, with_outliers, write_tiny_model

TOKENS = list(range(10, 74))
CPU = CpuKernels(1)


def plan_of(folder, quantization=None, **settings):
    return resolve(Config(str(folder), quantization=quantization, **settings))


def logprobs(plan, weights, kernels=CPU):
    decoder = Decoder(plan.target, weights, KVCache(plan.target, kernels, 4, 16), kernels, len(TOKENS))
    span = Span(TOKENS, 0, range(4), len(TOKENS), StateUse(saves=((len(TOKENS), 0),)))
    return decoder.forward([span]).log_softmax(-1)


def divergence(ours, exact):
    """The median, since with experts a rounding may tip a token's routing."""
    return (exact.exp() * (exact - ours)).sum(-1).median()


@pytest.mark.parametrize("name", MODELS)
def test_every_family_stays_near_transformers_in_fewer_bytes(tmp_path, name):
    folder = write_family(tmp_path, name)
    exact, plans = oracle_logprobs(folder, TOKENS), [plan_of(folder, flag) for flag in (None, "int8", "int4")]
    whole, eight, four = (load_target(plan, CPU) for plan in plans)
    near, far, draft = (divergence(logprobs(plans[0], each), exact) for each in (eight, four, whole.quantized(CPU, 4)))
    assert 0 < near < 0.03
    assert 10 * near < far < 2 * draft  # random weights have no outliers to refine
    assert four.nbytes < 0.85 * eight.nbytes < 0.85 * 0.4 * whole.nbytes


def test_refined_inputs_beat_narrow_groups(tmp_path):
    folder = with_outliers(write_tiny_model(tmp_path, hidden_size=256, intermediate_size=256, head_dim=32), 36)
    plan, exact = plan_of(folder, "int4"), oracle_logprobs(folder, TOKENS)
    ours, narrow = load_target(plan, CPU), load_weights(plan.target, plan.config, CPU, 4)
    narrow = replace(ours, layers=narrow.layers)
    assert set(OUTLIERS) < set(ours.layers[1].mixer.body.qkv.order[256:].tolist())
    assert divergence(logprobs(plan, ours), exact) < 0.6 * divergence(logprobs(plan, narrow), exact)


@pytest.mark.parametrize("name", ["granite", "gemma4-edge"])
def test_the_measured_inputs_are_those_of_transformers(tmp_path, name):
    plan = plan_of(folder := write_family(tmp_path, name))
    texts = [text[:100] for text in sample_tokens(plan.target, plan.tokenizer)]
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    model.model.layers[-1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(torch.tensor(texts))
    weights = load_target(plan, CPU)
    *_, last = map(Calibration(plan.target, weights, CPU, None, texts).measure, weights.layers)
    ours = last[id(weights.layers[-1].feed_forward.body.down)]
    np.testing.assert_allclose(ours, seen[0].square().sum((0, 1)), rtol=1e-3)


def test_neither_threads_nor_the_caches_settings_change_a_bit(tmp_path):
    folder = with_outliers(write_tiny_model(tmp_path, dtype="bfloat16"))
    first, second, threaded = (
        plan_of(folder, "int4"),
        plan_of(folder, "int4", max_model_len=64, block_size=5),
        CpuKernels(3),
    )
    assert torch.equal(logprobs(first, load_target(first, CPU)), logprobs(second, load_target(second, threaded)))


def test_the_reference_kernels_round_as_well(tmp_path):
    folder = with_outliers(write_tiny_model(tmp_path, max_position_embeddings=64))
    plan, exact = plan_of(folder, "int4"), oracle_logprobs(folder, TOKENS)
    ours, theirs = (divergence(logprobs(plan, load_target(plan, k), k), exact) for k in (CPU, ReferenceKernels()))
    assert 0.5 < ours / theirs < 2


@pytest.mark.parametrize(("quantization", "most"), [("int8", 1), ("int4", 4)])
def test_no_more_than_a_layers_matrices_are_ever_unrounded(tmp_path, quantization, most):
    alive, counts = [], []

    class Watched(CpuKernels):
        def pack(self, *arguments):
            alive.append(weakref.ref(matrix := super().pack(*arguments)))
            counts.append(sum(each() is not None for each in alive))
            return matrix

    weights = load_target(plan_of(write_tiny_model(tmp_path, num_hidden_layers=3), quantization), Watched(1))
    assert len(weights.layers) == 3
    assert max(counts) == most
    assert not any(each() for each in alive)


def test_the_log_says_what_was_saved_and_a_self_drafts_size_is_foreseen(tmp_path, caplog):
    folder = write_tiny_model(tmp_path)
    wide = {"load_format": "dummy", "hf_overrides": {"hidden_size": 768, "intermediate_size": 1536}}
    with caplog.at_level(logging.INFO, "forerun"):
        whole, rounded = (load_target(plan_of(folder, flag, **wide), CPU) for flag in (None, "int8"))
    said = re.search(r"Rounded to int8 .* takes (\d+) MB in place of (\d+) MB, which saves (\d+) MB", caplog.text)
    sizes = rounded.nbytes, whole.nbytes, whole.nbytes - rounded.nbytes
    assert list(map(int, said.groups())) == [round(size / 1e6) for size in sizes]
    assert rounded.quantized_bytes(CPU, 4) == pytest.approx(rounded.quantized(CPU, 4).nbytes, rel=0.01)


@pytest.mark.parametrize(
    ("inputs", "large", "group", "refined"),
    [
        (2048, 0, 128, 0),
        (2048, 20, 128, 32),
        (2048, 70, 128, 96),
        (2048, 200, 128, 128),
        (576, 90, 64, 64),
        (100, 3, 32, 0),
    ],
)
def test_inputs_are_refined_only_where_they_stand_out(inputs, large, group, refined):
    energy = np.ones(inputs, np.float32)
    energy[inputs - large :] = 100
    size, (importance, order) = plan_columns(energy)
    again = [] if order is None else order[inputs:].tolist()
    assert (size, len(again), len(importance)) == (group, refined, inputs + refined)
    assert (energy[again] == 100).sum() == min(large, refined)


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_a_sample_that_tells_nothing_weighs_all_inputs_alike(value):
    _, (importance, order) = plan_columns(np.array([value] + [0] * 255, np.float32))
    assert order is None
    assert importance.min() == importance.max() > 0
