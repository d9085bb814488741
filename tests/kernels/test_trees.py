"""A tree's nodes against plain decoding of their paths, bit for bit."""

import random

import pytest
import torch

from forerun_kernels.protocol import MAX_DETOUR, Rows
from test_support.kernels import CACHES, blank, ints, same_bits
from test_support.tree_kernels import TreeAttention, paths_of, random_parents


@pytest.mark.parametrize("seed", range(16))
def test_a_node_attends_as_its_path_would(kernels, seed):
    rng = random.Random(seed)
    # Across the ends of vectors, chunks, strips and sections.
    first, count = rng.choice([0, 1, 13, 29, 60, 125, 250]), rng.choice([5, 20, 40, 70])
    heads, kv_heads, head_dim = rng.choice([(1, 1, 32), (6, 2, 64), (7, 1, 32), (2, 2, 22), (2, 1, 96)])
    dtype = torch.bfloat16 if seed % 4 else rng.choice(CACHES)
    softmax = rng.choice([0, 0, 1, 3, 40]), rng.choice([None, torch.randn(heads)])
    shape = heads, kv_heads, head_dim, dtype, rng.choice([1, 7, 16, 32])
    tree = TreeAttention(kernels, first, random_parents(rng, first, count), *shape, *softmax)
    cut = rng.randrange(1, count)
    whole, in_two = tree.as_tree(), torch.cat([tree.as_tree(0, cut), tree.as_tree(cut)])
    assert whole.isfinite().all()
    assert same_bits(whole, tree.path_by_path())
    assert same_bits(in_two, whole)


def test_the_longest_detour_may_lie_far_from_its_positions(kernels):
    first, gap = 240, 300
    parents = [*range(first - 1, first + gap - 1), first - 1, *range(first + gap, first + gap + MAX_DETOUR - 1)]
    tree = TreeAttention(kernels, first, parents, 2, 1, 32, torch.bfloat16, 16)
    assert same_bits(tree.as_tree(gap), tree.path_by_path()[gap:])


def test_a_row_may_have_more_heads_than_a_bundle_has_queries(kernels):
    tree = TreeAttention(kernels, 30, [29, 29, 31, 30, 32], 210, 1, 32, torch.bfloat16, 16, window=9)
    assert same_bits(tree.as_tree(), tree.path_by_path())


@pytest.mark.parametrize("side", ["keys", "values"])
def test_a_nodes_nan_reaches_only_its_descendants(kernels, side):
    parents = random_parents(random.Random(1), 27, 24)
    tree = TreeAttention(kernels, 27, parents, 2, 1, 32, torch.bfloat16, 16)
    clean = tree.as_tree()
    for slot in 28, 33, 45:
        kept = getattr(tree, side)[slot].clone()
        getattr(tree, side)[slot] = torch.nan
        out, below = tree.as_tree(), torch.tensor([slot in path for path in paths_of(parents, 27)])
        assert out[below].isnan().all()
        assert same_bits(out[~below], clean[~below])
        getattr(tree, side)[slot] = kept


@pytest.mark.parametrize("dtype", CACHES, ids=str)
def test_a_moved_path_lies_as_if_it_had_been_stored_there(kernels, dtype):
    parents, path = [11, 11, 13, 12, 14, 12, 16], [13, 14, 16, 18]
    tree = TreeAttention(kernels, 12, parents, 4, 2, 22, dtype, 5)
    expected, out = tree.as_tree()[[slot - 12 for slot in path]], blank(4, 88)
    sources, targets = (
        ints([*(tree.table[0, p // 5] * 5 + p % 5 for p in each), -1]) for each in (path, range(12, 16))
    )
    kernels.move(tree.cache, sources, targets)
    kernels.attend(tree.queries[path], tree.cache, tree.chain(12, 4), out)
    assert same_bits(out, expected)


@pytest.mark.parametrize(
    ("message", "detour"),
    [
        ("length 4", [4]),
        ("length -1", [-1]),
        ("place 1", [1, 1]),
        ("place 3", [2, 3, 3]),
        ("place 8", [1, 8]),
        ("block 9", [1, 4]),
    ],
)
def test_a_detour_is_checked(cpu, message, detour):
    cache, x = cpu.new_cache(2, 4, 1, 2, torch.float32), torch.zeros(1, 2)
    rows = Rows(ints([2]), ints([0]), ints([[0, 9]]), ints([detour + [0] * (1 + MAX_DETOUR - len(detour))]))
    with pytest.raises(IndexError, match=message):
        cpu.store(x, x, cache, rows)
    with pytest.raises(IndexError, match=message):
        cpu.attend(x, cache, rows, x)


@pytest.mark.parametrize(("source", "target"), [(8, 0), (1, -1), (-2, 0)])
def test_a_move_is_checked(cpu, source, target):
    with pytest.raises(IndexError, match="slot"):
        cpu.move(cpu.new_cache(2, 4, 1, 2, torch.float32), ints([source]), ints([target]))
