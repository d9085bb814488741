"""A tree's nodes against plain decoding of their paths, bit for bit."""

import random

import pytest
import torch

from engine.config import Config
from engine.model.cache import KVCache, Slots
from engine.model.decoder import Decoder
from engine.model.weights import load_weights
from engine.resolve import resolve
from forerun_kernels.gpu.tiles import ATTENTION, ATTENTION_JOIN, SEGMENT
from forerun_kernels.select import load_kernels
from test_support.families import write_family
from test_support.kernels import ints, same_bits
from test_support.tree_kernels import TreeAttention, random_parents
from test_support.tree_steps import check_tree_steps


@pytest.mark.parametrize(("first", "window"), [(SEGMENT - 2, 5), (2, 0)])
def test_a_node_attends_as_its_path_would(kernels, first, window):
    """A detour crosses into the next lane, and the tile's first row has one of its own."""
    parents = [first - 1, first - 1, first + 1, first + 2, first + 1]
    tree = TreeAttention(kernels, first, parents, 2, 1, 8, torch.float32, 50, window, torch.randn(2))
    whole = tree.as_tree()
    assert whole.isfinite().all()
    assert same_bits(tree.as_tree(3), whole[3:])
    assert same_bits(tree.path_by_path(), whole)


@pytest.mark.parametrize(("dtype", "widest"), ATTENTION, ids=str)
def test_random_trees_attend_as_their_paths_would(kernels, on_gpu, dtype, widest):
    if not on_gpu:
        pytest.skip("too large for the interpreter")
    rng = random.Random(widest)
    for first in 0, 50, SEGMENT - 9, ATTENTION_JOIN.rows * SEGMENT - 5:
        shape = *rng.choice([(28, 4), (4, 4), (6, 2)]), widest, dtype, rng.choice([5, 16])
        tree = TreeAttention(kernels, first, random_parents(rng, first, 70), *shape, rng.choice([0, 3, 100]))
        whole = tree.as_tree()
        assert same_bits(tree.as_tree(31), whole[31:])
        assert same_bits(tree.path_by_path(), whole)


def test_a_move_reads_each_slot_before_it_is_overwritten(kernels):
    cache = kernels.new_cache(3, 2, 5, 8, torch.float16)
    before = [side.normal_().flatten(0, 1).clone() for side in (cache.keys, cache.values)]
    kernels.move(cache, ints([1, 2, 5, -1]), ints([0, 1, 2, -1]))
    for side, old in zip((cache.keys, cache.values), before, strict=True):
        assert torch.equal(side.flatten(0, 1), old[[1, 2, 5, 3, 4, 5]])


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-edge", "qwen3.5-moe"])
def test_steps_of_trees_equal_plain_decoding(tmp_path, on_gpu, name, graphs):
    if not on_gpu:
        pytest.skip("too large for the interpreter")
    plan = resolve(Config(str(write_family(tmp_path, name, dtype="bfloat16")), kernels="triton"))
    kernels, spec = load_kernels("triton", graphs=graphs), plan.target
    cache = KVCache(spec, kernels, 128, 16, slots=Slots(4))
    decoder = Decoder(spec, load_weights(spec, plan.config, kernels), cache, kernels, plan.max_model_len)
    check_tree_steps(decoder, random.Random(0), steps=6, nodes=40)
