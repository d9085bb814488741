import numpy as np
import pytest
import torch

from forerun_kernels.sampling import NO_TOKEN, SampleRow, SampleRule
from test_support.backends import back_end
from test_support.kernels import strided


def random_row(random, width):
    def pick(*options):
        return options[random.integers(len(options))]

    def maybe(value):
        return value if random.random() < 0.4 else None

    vocab = max(1, width - pick(0, 0, 3))
    rule = SampleRule(
        vocab,
        seed=int(random.integers(-(2**63), 2**63)),
        temperature=pick(0, 1e-300, 1e-7, 0.3, 0.8, 1, 2, 100),
        top_k=pick(0, 0, 1, 2, 40, 700, 10**9),
        top_p=pick(1, 1, 1e-9, 0.37, 0.91, 0.993),
        min_p=pick(0, 0, 1e-3, 0.2, 1),
        repetition_penalty=pick(1, 0.7, 1.3),
        presence_penalty=pick(0, -1, 0.6),
        frequency_penalty=pick(0, 0.3),
        bias=maybe(random.choice([0, 0, 0, 2, -100], vocab).astype(np.float32)),
        history=maybe(random.choice([0, 0, 0, 1, 2, 7], vocab).astype(np.int32)),
    )
    allowed = random.random(-(-vocab // 32) * 32) < pick(0.002, 0.5)
    return SampleRow(
        rule,
        position=int(random.integers(10**5)),
        pending=random.integers(vocab, size=random.integers(5)).tolist(),
        mask=maybe(np.packbits(allowed, bitorder="little").view(np.int32)),
        logprobs=maybe(pick(0, 1, 20)),
        given=int(random.integers(width)) if random.random() < 0.05 else None,
    )


def assert_samples_as_the_reference(kernels, logits, rows):
    for ours, expected in zip(kernels.sample(logits, rows), back_end("reference").sample(logits, rows), strict=True):
        assert ours.token == expected.token
        assert ours.margin == pytest.approx(expected.margin, rel=1e-9, abs=1e-12)
        assert ours.logprob == pytest.approx(expected.logprob, abs=1e-6)
        assert [token for token, _ in ours.top] == [token for token, _ in expected.top]
        assert dict(ours.top) == pytest.approx(dict(expected.top), abs=1e-6)


@pytest.mark.parametrize(("width", "count"), [(1, 50), (19, 300), (1003, 300), (50_001, 12)])
@pytest.mark.parametrize("ties", [False, True])
def test_sample_equals_the_reference(cpu, width, count, ties):
    random = np.random.default_rng([width, ties])
    logits = torch.randn(count, width) * torch.rand(count, 1) * 8 + torch.randn(count, 1) * 10
    logits[torch.rand(count, width) < 0.05] = -torch.inf
    logits = strided(logits.round() if ties else logits)
    before = logits.clone()
    assert_samples_as_the_reference(cpu, logits, [random_row(random, width) for _ in range(count)])
    assert torch.equal(logits, before)


@pytest.mark.parametrize("ties", [False, True])
def test_top_p_keeps_the_references_tokens_of_a_flat_distribution(cpu, ties):
    logits = torch.randn(1, 6000) * 0.5
    logits = (logits * 20).round() / 20 if ties else logits
    for top_p in 1e-9, 0.1, 0.6, 0.99:
        rule = SampleRule(6000, temperature=1, top_p=top_p)
        assert_samples_as_the_reference(cpu, logits.expand(30, -1), [SampleRow(rule, at) for at in range(30)])


def test_extreme_penalties_sample_as_the_reference(cpu):
    history = np.tile(np.arange(4, dtype=np.int32), 10)
    rules = [
        SampleRule(40, temperature=temperature, top_p=0.9, repetition_penalty=penalty, history=history)
        for penalty in (1e-40, 1e-30, 1e38)
        for temperature in (0, 1)
    ]
    assert_samples_as_the_reference(cpu, torch.randn(6, 40) * 9, [SampleRow(rule, 0) for rule in rules])


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
@pytest.mark.parametrize("at", [0, 36])
def test_a_spoiled_row_fails_alone(cpu, spoiler, at):
    logits = torch.randn(2, 37)
    logits[0, at] = spoiler
    spoiled, sound = cpu.sample(logits, [SampleRow(SampleRule(30), 0, logprobs=2)] * 2)
    assert spoiled.token == NO_TOKEN
    assert sound.token == logits[1, :30].argmax()


def test_a_row_samples_the_same_alone(cpu):
    random, logits = np.random.default_rng(0), torch.randn(40, 3000) * 3
    rows = [random_row(random, 3000) for _ in logits]
    assert cpu.sample(logits, rows) == [cpu.sample(logits[i : i + 1], [row])[0] for i, row in enumerate(rows)]
