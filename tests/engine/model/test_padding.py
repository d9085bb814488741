"""The GPU's inputs, on the CPU's kernels."""

import random

import numpy as np
import pytest
import torch

from engine.model import padding
from engine.model.decoder import PASS_ROWS, Span
from forerun_kernels.cuda import CudaPlatform
from forerun_kernels.select import load_kernels
from forerun_kernels.transfer import upload


@pytest.mark.parametrize("block_size", [1, 16])
def test_padding_to_a_bucket_changes_no_result_and_captures_nothing_late(folder, load_decoder, monkeypatch, block_size):
    kernels, rng, count = load_kernels("cpu", threads=1), random.Random(0), 6
    settings = {"blocks": count * 512 // block_size, "block_size": block_size}
    plain = load_decoder(folder, kernels, **settings)
    monkeypatch.setattr(kernels, "platform", CudaPlatform())
    padded = load_decoder(folder, kernels, **settings)
    captured = set(padded._programs)
    assert {rows for rows, _ in captured} == set(CudaPlatform.buckets)

    tables, done = np.arange(settings["blocks"], dtype=np.int32).reshape(count, -1), [0] * count
    for longest in [1, 2, 1, 3, 9, 30, PASS_ROWS // 5, 1, 40, 2] * 2:
        spans = []
        for index in rng.sample(range(count), count if longest > 40 else rng.randint(1, count)):
            tokens = rng.choices(range(400), k=longest if longest > 40 else rng.randint(1, longest))
            spans.append(Span(tokens, done[index], tables[index], rng.choice([0, 1, len(tokens)])))
            done[index] += len(tokens)
        assert torch.equal(padded.forward(spans), plain.forward(spans))
    assert set(padded._programs) == captured


def test_tokens_from_the_device_serve_once_and_only_changes_are_uploaded(folder, load_decoder, monkeypatch):
    kernels, sizes = load_kernels("cpu", threads=1), []
    plain = load_decoder(folder, kernels)
    monkeypatch.setattr(kernels, "platform", CudaPlatform())
    padded, spans = load_decoder(folder, kernels), [Span([0], 0, [0], 1), Span([0], 0, [1], 1)]
    expected = plain.forward([spans[0]._replace(tokens=[7]), spans[1]._replace(tokens=[9])])
    assert torch.equal(padded.feed(spans, torch.tensor([7.0, 9.0])), expected)
    assert torch.equal(padded.forward(spans), plain.forward(spans))
    monkeypatch.setattr(padding, "upload", lambda array, device: sizes.append(array.size) or upload(array, device))
    padded.forward([spans[0], Span([0], 1, [1], 1)])
    assert sizes == [2]  # one position, and its place


def test_the_cpu_pads_nothing(folder, load_decoder):
    decoder = load_decoder(folder)
    decoder.forward([Span([1, 2, 3], 0, [0], 1)])
    assert list(decoder._programs) == [(3, 1)]
    assert len(decoder.cache.layers[0].keys) == decoder.cache.blocks


def test_an_upload_keeps_what_the_array_held():
    array = np.arange(12, dtype=np.int32).reshape(3, 4)
    copy = upload(array[:2, :3], torch.device("cpu"))
    array[:] = 0
    assert copy.tolist() == [[0, 1, 2], [4, 5, 6]]
