"""Every back end's sampler against transformers, the definition and the statistics."""

import math
import random

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from forerun_kernels.reference.sampler import noise, survivors
from forerun_kernels.sampling import GOLDEN, MAX_MARGIN, NO_TOKEN, SampleRow, SampleRule, mix, noise_key
from forerun_kernels.select import load_kernels


@pytest.fixture(params=["reference", "cpu"])
def kernels(request):
    return load_kernels(request.param, threads=1)


def random_logits(vocab, seed=0, spread=2.5):
    return torch.randn(1, vocab, generator=torch.Generator().manual_seed(seed)) * spread


def sample(kernels, logits, rule=None, **row):
    logits = torch.as_tensor(logits, dtype=torch.float32).view(1, -1)
    return kernels.sample(logits, [SampleRow(rule or SampleRule(logits.shape[1]), 0, **row)])[0]


def draw(kernels, logits, rows):
    return [sampled.token for sampled in kernels.sample(logits.repeat(len(rows), 1), rows)]


def mask_of(tokens, vocab):
    allowed = np.isin(np.arange(-(-vocab // 32) * 32), tokens)
    return np.packbits(allowed, bitorder="little").view(np.int32)


def transformers_scores(logits, rule):
    """float64 [vocab]: log-probabilities up to a constant, and -inf for what transformers drops."""
    seen = torch.tensor([[]] if rule.history is None else [np.flatnonzero(rule.history).tolist()], dtype=torch.long)
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(rule.repetition_penalty),
        hf.TemperatureLogitsWarper(rule.temperature),
        hf.TopKLogitsWarper(rule.top_k or rule.vocab),
        hf.TopPLogitsWarper(rule.top_p),
        hf.MinPLogitsWarper(rule.min_p),
    ]
    return hf.LogitsProcessorList(processors)(seen, logits.double())[0]


def random_rule(seed, vocab):
    rng = random.Random(seed)
    return SampleRule(
        vocab,
        seed=rng.getrandbits(64),
        temperature=rng.choice([0.3, 1.0, 2.5]),
        top_k=rng.choice([0, 0, 1, 7, 60, vocab + 5]),
        top_p=rng.choice([1.0, 0.97, 0.6, 1e-6]),
        min_p=rng.choice([0.0, 0.0, 0.01, 0.3]),
        repetition_penalty=rng.choice([1.0, 0.7, 1.5]),
        history=np.array(rng.choices([0, 0, 1, 2], k=vocab), np.int32),
    )


def test_the_reference_keeps_the_tokens_that_transformers_keeps():
    for seed in range(200):
        logits, rule = random_logits(301, seed), random_rule(seed, 301)
        kept, _ = survivors(logits[0].numpy(), SampleRow(rule, 0))
        assert kept.tolist() == transformers_scores(logits, rule).isfinite().nonzero()[:, 0].tolist()


def test_the_winner_is_the_best_of_transformers_scores_plus_noise(kernels):
    for seed in range(100):
        logits, rule = random_logits(301, seed), random_rule(seed, 301)
        scores = transformers_scores(logits, rule).numpy()
        expected = [(scores + noise(rule.seed, position, np.arange(301))).argmax() for position in range(8)]
        assert draw(kernels, logits, [SampleRow(rule, position) for position in range(8)]) == expected


def test_the_noise_is_a_splitmix64_stream():
    assert mix(GOLDEN) == 0xE220A8397B1DCDAF  # the generator's first output from seed 0
    words = [mix((noise_key(-5, 9) + GOLDEN * (token + 1)) % 2**64) for token in range(50)]
    assert noise(-5, 9, np.arange(50)).tolist() == [-math.log(-math.log(((w >> 32) + 0.5) / 2**32)) for w in words]


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize("options", [{}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.2}])
def test_draws_pass_a_chi_square_test(kernels, options, varying):
    logits, draws = random_logits(20, spread=0.8), 3000
    rule = SampleRule(20, temperature=1.3, **options)
    rows = [
        SampleRow(rule, n) if varying == "position" else SampleRow(SampleRule(20, n, 1.3, **options), 0)
        for n in range(draws)
    ]
    counts = torch.bincount(torch.tensor(draw(kernels, logits, rows)), minlength=20)
    expected = transformers_scores(logits, rule).softmax(0) * draws
    kept = expected > 0
    assert torch.equal(counts > 0, kept)
    statistic = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum().double() - 1) / 2, statistic / 2) > 1e-3


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0}])
def test_equal_logits_pass_a_filter_together(kernels, options):
    rows = [SampleRow(SampleRule(4, temperature=1.0, **options), position) for position in range(100)]
    assert set(draw(kernels, torch.tensor([[2.0, 1.9, 2.0, 2.0]]), rows)) == {0, 2, 3}


@pytest.mark.parametrize("temperature", [0.0, 1e-7, 5e-324])
def test_a_vanishing_temperature_is_greedy(kernels, temperature):
    logits = random_logits(300)
    rule = SampleRule(300, temperature=temperature, top_p=0.9, min_p=0.1)
    assert sample(kernels, logits, rule).token == logits.argmax()


def test_a_tie_goes_to_the_lower_id_and_the_margin_is_capped(kernels):
    assert sample(kernels, [1, 3, 3])[:2] == (1, 0)
    assert sample(kernels, [1, 3, 2.5])[:2] == (1, 0.5)
    assert sample(kernels, [1, 300, 2])[:2] == (1, MAX_MARGIN)


@pytest.mark.parametrize(
    ("history", "pending", "expected"),
    [(0, (), 6), (1, (), 3), (2, (), 2.25), (0, (0,), 2.25), (3, (0, 1, 0), 1.75)],
)
def test_bias_comes_before_penalties_which_count_pending_tokens(kernels, history, pending, expected):
    rule = SampleRule(
        3,
        repetition_penalty=2.0,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        bias=np.array([2, 0, 0], np.float32),
        history=np.array([history, 0, 0], np.int32),
    )
    assert sample(kernels, [4, -9, 0], rule, pending=pending)[:2] == (0, expected)
    assert rule.history.tolist() == [history, 0, 0]


def test_masked_and_padded_ids_are_dropped_before_the_filters(kernels):
    logits = torch.arange(80.0)[None] / 100
    rule = SampleRule(70, temperature=1.0, top_k=3)
    rows = [SampleRow(rule, position, mask=mask_of([0, 31, 32, 63, 75], 70)) for position in range(100)]
    assert set(draw(kernels, logits, rows)) == {31, 32, 63}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_an_empty_mask_or_a_broken_logit_gives_no_token(kernels, temperature):
    rule = SampleRule(3, temperature=temperature)
    assert sample(kernels, [1, 2, 3], rule, mask=mask_of([], 3)).token == NO_TOKEN
    assert sample(kernels, [1, math.nan, 3], rule).token == NO_TOKEN
    assert sample(kernels, [1, math.inf, 3], rule).token == NO_TOKEN
    assert sample(kernels, [-math.inf, 2, -math.inf], rule).token == 1


@pytest.mark.parametrize("given", [None, 5])
def test_logprobs_are_those_of_the_whole_raw_row(kernels, given):
    logits = random_logits(301)
    logits[0, [200, 17]] = 9.0
    before, expected = logits.clone(), logits[0].double().log_softmax(0)
    rule = SampleRule(290, temperature=0.5, bias=np.full(290, 3, np.float32))
    sampled = sample(kernels, logits, rule, mask=mask_of([40], 290), logprobs=4, given=given)
    assert sampled.token == (given or 40)
    assert sampled.logprob == pytest.approx(expected[sampled.token].item(), abs=1e-5)
    likeliest = expected.argsort(descending=True, stable=True)[:4].tolist()
    assert sampled.top == tuple((token, pytest.approx(expected[token].item(), abs=1e-5)) for token in likeliest)
    assert torch.equal(logits, before)
