import random

import numpy as np
import pytest
import torch

from engine.model import decoder as decoder_module
from engine.model.decoder import PASS_ROWS, Decoder, Span
from forerun_kernels.select import load_kernels
from test_support.models import write_tiny_model

TABLE = np.arange(64, dtype=np.int32)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(400), k=count)


def all_logits(decoder, tokens):
    return decoder.forward([Span(tokens, 0, TABLE, len(tokens))]).clone()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_chunks_among_batch_mates_equal_the_whole_bit_for_bit(tmp_path, kernels, load_decoder, dtype, block_size):
    folder = write_tiny_model(tmp_path, dtype=dtype, attention_bias=True)
    rng = random.Random(block_size)
    sequences = [random_tokens(length, seed=length) for length in (70, 33, 2)]
    alone = load_decoder(folder, kernels)
    expected = [all_logits(alone, tokens) for tokens in sequences]

    decoder = load_decoder(folder, kernels, blocks=210, block_size=block_size)
    shuffled = rng.sample(range(210), 210)
    done = [0, 0, 0]
    while unfinished := [index for index in range(3) if done[index] < len(sequences[index])]:
        spans, wanted = [], []
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            chunk = sequences[index][done[index] : done[index] + rng.choice([1, 1, 2, 4, 19])]
            spans.append(Span(chunk, done[index], shuffled[index::3], rng.randint(0, len(chunk))))
            done[index] += len(chunk)
            wanted.append(expected[index][done[index] - spans[-1].logits : done[index]])
        assert torch.equal(decoder.forward(spans), torch.cat(wanted))


@pytest.mark.parametrize("wanted", [0, 1, 30, 200])
def test_a_span_may_be_cut_between_passes(folder, kernels, load_decoder, wanted):
    decoder = load_decoder(folder, kernels, blocks=128)
    tokens = random_tokens(200)
    expected = all_logits(decoder, tokens)
    mate = Span(random_tokens(PASS_ROWS - 180, seed=1), 0, TABLE, 0)
    assert torch.equal(decoder.forward([mate, Span(tokens, 0, TABLE + 64, wanted)]), expected[200 - wanted :])


def test_a_batch_may_have_more_spans_than_a_pass_has_rows(folder, kernels, load_decoder):
    count = PASS_ROWS + 9
    decoder = load_decoder(folder, kernels, blocks=count)
    expected = torch.cat([all_logits(decoder, [token]) for token in range(7)])
    logits = decoder.forward([Span([index % 7], 0, [index], 1) for index in range(count)])
    assert torch.equal(logits, expected[torch.arange(count) % 7])


@pytest.mark.parametrize("spans", [[], [Span([], 0, [], 0)]])
def test_an_empty_batch_has_no_logits(folder, load_decoder, spans):
    decoder = load_decoder(folder)
    assert decoder.forward(spans).shape == (0, decoder.spec.vocab)


@pytest.mark.parametrize("span", [Span([1, 2], 15, [0], 1), Span([1, 2], 511, TABLE, 1), Span([1], 0, [0], 2)])
def test_a_span_that_overruns_never_reaches_the_kernels(folder, load_decoder, span):
    with pytest.raises(ValueError, match="overrun"):
        load_decoder(folder).forward([span])


def test_only_the_most_recently_used_shapes_stay_captured(folder, kernels, load_decoder, monkeypatch):
    captured = []
    capture = kernels.capture
    monkeypatch.setattr(decoder_module, "MAX_PROGRAMS", 2)
    decoder = load_decoder(folder, kernels)
    monkeypatch.setattr(kernels, "capture", lambda launch: captured.append(rows) or capture(launch))
    for rows in 1, 2, 1, 3, 1, 2:
        all_logits(decoder, random_tokens(rows))
    assert captured == [1, 2, 3, 2]


def test_a_self_draft_reads_the_targets_kv_and_leaves_no_trace(folder, kernels, load_decoder):
    tokens = random_tokens(24)
    expected = all_logits(load_decoder(folder, kernels), tokens)[20:]
    target = load_decoder(folder, kernels)
    draft = Decoder(target.spec, target.weights.quantized(kernels, 8), target.cache, kernels, 512)
    target.forward([Span(tokens[:20], 0, TABLE, 0)])
    tail = [Span(tokens[20:], 20, TABLE, 4)]
    assert 0 < (draft.forward(tail) - expected).abs().max() < 0.5
    assert torch.equal(target.forward(tail), expected)


def test_a_step_of_131072_rows_never_holds_the_activations_of_more_than_a_pass(tmp_path, load_decoder, monkeypatch):
    count, kernels, sizes = 131_072, load_kernels("cpu", threads=1), set()
    folder = write_tiny_model(tmp_path, "mistral", max_position_embeddings=count, sliding_window=4, num_hidden_layers=1)
    decoder, linear = load_decoder(folder, kernels, blocks=count // 16), kernels.linear

    def spy(x, matrix, out, add=False):
        sizes.add(out.untyped_storage().nbytes())
        linear(x, matrix, out, add)

    monkeypatch.setattr(kernels, "linear", spy)
    tokens = random_tokens(count)
    last = decoder.forward([Span(tokens, 0, np.arange(count // 16, dtype=np.int32), 1)]).clone()
    assert max(sizes) <= 4 * PASS_ROWS * 2 * decoder.spec.layers[0].feed_forward.body.width
    torch.testing.assert_close(last, all_logits(decoder, tokens[-4:])[-1:], atol=1e-4, rtol=0)
