import math

import numpy as np
import pytest
import torch

from forerun_kernels.gpu import sampler
from forerun_kernels.sampling import NO_TOKEN, SampleRow, SampleRule
from test_support.kernels import strided

FILTERS = [
    {"temperature": 0.0, "top_k": 3},
    {"temperature": 5e-324, "top_p": 0.9, "min_p": 0.1},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 2},
    {"temperature": 1.0, "top_p": 0.4},
    {"temperature": 100.0, "top_p": 0.9},
    {"temperature": 9.0, "top_k": 40, "top_p": 0.3},
    {"temperature": 9.0, "top_k": 10**9, "min_p": 0.7},
]


def random_rows(random, width, count):
    """Each filter in turn, with a bias, penalties, a mask and logprobs by the toss of a coin."""

    def toss(value):
        return value if random.random() < 0.5 else None

    vocab = width - 2
    for index in range(count):
        bias = toss(random.integers(-3, 4, vocab).astype(np.float32))
        history = toss(random.integers(0, 6, vocab, dtype=np.int32))
        penalties = {"repetition_penalty": 1.3, "presence_penalty": -0.4, "frequency_penalty": 0.7}
        seed = int(random.integers(2**64, dtype=np.uint64))
        rule = SampleRule(vocab, seed, bias=bias, history=history, **FILTERS[index % len(FILTERS)], **penalties)
        mask = toss(random.integers(-(2**31), 2**31, -(-vocab // 32), dtype=np.int32))
        pending = random.integers(vocab, size=index % 5).tolist()
        yield SampleRow(rule, index * 997, pending, mask, toss(index % 3 * 10), width - 1 if index % 11 == 9 else None)


def assert_agrees(sampled, expected):
    for ours, theirs in zip(sampled, expected, strict=True):
        assert ours.token == theirs.token
        assert ours.margin == pytest.approx(theirs.margin, rel=1e-9, abs=1e-12)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert ours.top == tuple((token, pytest.approx(logprob, abs=1e-5)) for token, logprob in theirs.top)


@pytest.mark.parametrize(("width", "ties"), [(7, True), (1500, True), (1500, False), (152_064, False)])
def test_sample_equals_the_reference_and_ignores_the_batch(kernels, reference, on_gpu, monkeypatch, width, ties):
    if width > 1500 and not on_gpu:
        pytest.skip("too slow for the interpreter")
    monkeypatch.setattr(sampler, "_SLAB", 7)
    rows = list(random_rows(np.random.default_rng([width, ties]), width, 48 if on_gpu else 16))
    logits = torch.randn(len(rows), width) * 3 + 20
    logits[torch.rand_like(logits) < 0.05] = -torch.inf
    logits = strided(logits.round() if ties else logits)
    before, sampled = logits.clone(), kernels.sample(logits, rows)
    assert_agrees(sampled, reference.sample(logits, rows))
    assert torch.equal(logits, before)
    for index in 2, 7:
        assert kernels.sample(logits[index : index + 1], [rows[index]]) == [sampled[index]]


def test_a_filter_may_keep_more_than_a_stretch_and_cuts_where_the_reference_does(kernels, reference):
    logits = (torch.arange(2100.0) / 1e4).repeat(12, 1)
    rules = [SampleRule(2100, temperature=1.0, top_p=0.55), SampleRule(2100, temperature=1.0, top_k=1024, top_p=0.999)]
    rows = [SampleRow(rules[position % 2], position) for position in range(12)]
    assert_agrees(kernels.sample(logits, rows), reference.sample(logits, rows))


def test_a_spoiled_row_or_an_empty_mask_gives_no_token_and_harms_no_other(kernels):
    logits = torch.tensor([[1, math.nan, 3], [1, math.inf, 3], [-math.inf] * 3, [1, 2, 3], [1, 90, 3]])
    row = SampleRow(SampleRule(3, temperature=1.0, top_k=2, top_p=0.9), 0, logprobs=2)
    rows = [row, row, row, row._replace(mask=np.zeros(1, np.int32)), row]
    assert [sampled.token for sampled in kernels.sample(logits, rows)] == [NO_TOKEN] * 4 + [1]


def test_the_likeliest_tokens_tie_to_the_lower_id_across_stretches_and_signs_of_zero(kernels):
    logits = torch.full((1, 2100), -torch.inf)
    logits[0, [2099, 1500, 1024, 1023, 7, 3]] = torch.tensor([0.0, -0.0, -1.5, -1.5, -0.0, -2.0])
    (sampled,) = kernels.sample(logits, [SampleRow(SampleRule(2100), 0, logprobs=8)])
    assert [token for token, _ in sampled.top] == [7, 1500, 2099, 1023, 1024, 3, 0, 1]


def test_histories_on_the_device_follow_requests_that_come_and_go(kernels, reference):
    random, rules = np.random.default_rng(0), []
    for step in range(6):
        vocab = 6 + step  # so that the table widens under the rules that it holds
        bias = random.normal(size=vocab).astype(np.float32) if step % 2 else None
        history = random.integers(2, size=vocab, dtype=np.int32)
        rules = [*rules[-2:], SampleRule(vocab, repetition_penalty=2, frequency_penalty=1, bias=bias, history=history)]
        logits, rows = torch.randn(len(rules), 12), [SampleRow(rule, step) for rule in rules]
        sampled = kernels.sample(logits, rows)
        assert_agrees(sampled, reference.sample(logits, rows))
        for rule, each in zip(rules, sampled, strict=True):
            rule.count(each.token)
            rule.count(each.token)


def test_ties_at_a_threshold_survive_together_among_more_candidates_than_are_weighed_at_a_time(kernels, reference):
    logits = -(torch.arange(2300) // 700).float().repeat(6, 1)
    logits[:, :350] = 0.0
    filters = {"top_k": 1}, {"top_k": 701, "top_p": 0.7}, {"top_p": 0.999}
    rows = [SampleRow(SampleRule(2300, temperature=2.0, **filters[row % 3]), row) for row in range(6)]
    assert_agrees(kernels.sample(logits, rows), reference.sample(logits, rows))
