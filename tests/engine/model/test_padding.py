"""The GPU's inputs, on the CPU's kernels."""

import random

import numpy as np
import pytest
import torch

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
    assert list(padded._programs) == [(rows, rows) for rows in reversed(CudaPlatform.buckets)]

    tables, done = np.arange(settings["blocks"], dtype=np.int32).reshape(count, -1), [0] * count
    for longest in [1, 2, 1, 3, 9, 30, PASS_ROWS // 5, 1, 40, 2] * 2:
        spans = []
        for index in rng.sample(range(count), count if longest > 40 else rng.randint(1, count)):
            tokens = rng.choices(range(400), k=longest if longest > 40 else rng.randint(1, longest))
            spans.append(Span(tokens, done[index], tables[index], rng.choice([0, 1, len(tokens)])))
            done[index] += len(tokens)
        assert torch.equal(padded.forward(spans), plain.forward(spans))
    assert len(padded._programs) == len(CudaPlatform.buckets)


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
