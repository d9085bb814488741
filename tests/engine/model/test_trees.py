"""Trees through the decoder, against plain decoding of each path, bit for bit."""

import random

import numpy as np
import pytest
import torch

from engine.model.cache import KVCache, Slots
from engine.model.decoder import PASS_ROWS, Decoder
from engine.model.inputs import NO_SLOT, Move, Replay, Span, StateUse
from forerun_kernels.cuda import CudaPlatform
from forerun_kernels.protocol import MAX_DETOUR, MAX_MOVES
from forerun_kernels.select import load_kernels
from test_support.families import write_family
from test_support.tree_kernels import leaves_of, random_parents
from test_support.tree_steps import check_tree_steps

TABLE = np.arange(64, dtype=np.int32)


@pytest.fixture
def cpu():
    return load_kernels("cpu", threads=1)


def with_seats(decoder):
    spec, kernels, old = decoder.spec, decoder.kernels, decoder.cache
    cache = KVCache(spec, kernels, old.blocks, old.block_size, slots=Slots(4))
    return Decoder(spec, decoder.weights, cache, kernels, decoder.max_model_len)


@pytest.mark.parametrize(
    ("name", "block_size"), [("smollm3", 16), ("gpt-oss", 5), ("gemma4-edge", 1), ("qwen3.5-moe", 7)]
)
def test_steps_of_trees_equal_plain_decoding(tmp_path, kernels, load_decoder, name, block_size):
    folder = write_family(tmp_path, name, dtype="bfloat16")
    decoder = with_seats(load_decoder(folder, kernels, blocks=512 // block_size, block_size=block_size))
    check_tree_steps(decoder, random.Random(block_size), *((2, 6) if "reference" in kernels.description else (5, 24)))


def test_padded_passes_go_from_trees_to_chains_and_back(tmp_path, cpu, load_decoder, monkeypatch):
    monkeypatch.setattr(cpu, "platform", CudaPlatform())
    check_tree_steps(with_seats(load_decoder(write_family(tmp_path, "qwen3.5"), cpu)), random.Random(0), 5, 24)


@pytest.mark.parametrize("mate_rows", [0, PASS_ROWS - 20, PASS_ROWS - 3])
def test_a_tree_may_be_read_level_by_level_or_cut_between_passes(folder, cpu, load_decoder, mate_rows):
    decoder, rng = load_decoder(folder, cpu, blocks=128), random.Random(mate_rows)
    tokens, parents = rng.choices(range(400), k=50), random_parents(rng, 10, 40)
    mate = Span([1] * mate_rows, 0, TABLE + 64, 0)
    whole = decoder.forward([mate, Span(tokens, 0, TABLE, 50, parents=parents)]).clone()
    for start, end in (10, 11), (11, 19), (19, 50):
        level = Span(tokens[start:end], start, TABLE, end - start, parents=parents[: end - 10])
        assert torch.equal(decoder.forward([level]), whole[start:end])
    for path in leaves_of(parents, 10):
        assert torch.equal(decoder.forward([Span([tokens[slot] for slot in path], 10, TABLE, len(path))]), whole[path])


def test_a_move_may_be_longer_than_one_call_of_the_kernels_takes(folder, cpu, load_decoder):
    decoder, tokens = load_decoder(folder, cpu), random.Random(0).choices(range(400), k=MAX_MOVES + 9)
    expected = decoder.forward([Span([*tokens, 5], 0, TABLE, 1)]).clone()
    decoder.move([Move([40, *TABLE], 0, range(16, 16 + len(tokens)))])
    assert torch.equal(decoder.forward([Span([5], len(tokens), [40, *TABLE], 1)]), expected)


def test_a_detour_may_be_as_long_as_the_limit_and_no_longer(folder, cpu, load_decoder):
    decoder = load_decoder(folder, cpu)

    def detour(length):
        return decoder.forward([Span([1, 2, *[3] * length], 0, TABLE, 1, parents=[0, 0, *range(2, length + 1)])])

    assert torch.equal(detour(MAX_DETOUR).clone(), decoder.forward([Span([1, *[3] * MAX_DETOUR], 0, TABLE, 1)]))
    with pytest.raises(ValueError, match=f"more than {MAX_DETOUR} nodes"):
        detour(MAX_DETOUR + 1)


def test_what_is_no_tree_never_reaches_the_kernels(tmp_path, cpu, load_decoder):
    decoder = load_decoder(write_family(tmp_path, "qwen3.5"), cpu)
    for parents, message in (
        ([1, 3], "slot 3 is 3"),
        ([0, 2], "slot 2 is 0"),
        ([0] * 5, "too many"),
        ([0] * 3, "branches"),
    ):
        with pytest.raises(ValueError, match=message):
            decoder.forward([Span([1, 2, 3, 4], 0, TABLE, 1, StateUse(NO_SLOT, ((2, 0),), 0), parents)])
    for slots in [4, 4], [2], [16]:
        with pytest.raises(ValueError, match="do not rise"):
            decoder.move([Move([0], 3, slots)])
    for rows in [1, 1], [-1], [256]:
        with pytest.raises(ValueError, match="do not rise"):
            decoder.replay([Replay(rows, 0)])
