import random

import pytest
import torch

from forerun_kernels.protocol import DeltaInputs, Runs
from test_support.kernels import blank, ints, same_bits, stayed_inside, strided
from test_support.tree_kernels import leaves_of, random_parents

SLOTS = 7


class Convolution:
    def __init__(self, rows, taps, width):
        self.x, self.weight = torch.randn(rows, width), torch.randn(taps, width)
        self.states = torch.randn(SLOTS, taps - 1, width)

    def run(self, kernels, states, runs, rows=slice(None)):
        out = blank(*self.x[rows].shape)
        kernels.convolve(strided(self.x[rows]), self.weight, states, runs, out)
        return out


class DeltaRule:
    def __init__(self, rows, key_heads, heads, key_dim, value_dim):
        widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads
        self.by_row = [torch.randn(rows, width) * 2 for width in widths]
        self.by_row[3][1], self.by_row[3][2] = -12, 100  # at both ends of the softplus
        self.by_head = torch.rand(heads) + 0.1, torch.randn(heads)
        self.states = torch.randn(SLOTS, heads, key_dim, value_dim)

    def inputs(self, rows=slice(None)):
        return DeltaInputs(*(strided(part[rows]) for part in self.by_row), *self.by_head)

    def run(self, kernels, states, runs, rows=slice(None)):
        x = self.inputs(rows)
        out = blank(*x.values.shape)
        kernels.delta_rule(x, states, runs, out)
        return out


def runs_of(rows, table, saves):
    return Runs(ints(table), ints([saves.get(row, (-1, -1)) for row in range(rows)]))


CASES = [
    (Convolution, (4, 70), False),
    (Convolution, (2, 5), False),
    (Convolution, (7, 5), False),
    (DeltaRule, (2, 4, 12, 5), False),
    (DeltaRule, (1, 1, 130, 20), False),
    (Convolution, (4, 8192), True),
    (Convolution, (8, 300), True),
    (DeltaRule, (16, 32, 128, 128), True),
    (DeltaRule, (1, 2, 256, 256), True),
]


@pytest.mark.parametrize(("kind", "shape", "large"), CASES)
def test_runs_equal_the_reference_and_ignore_the_batch_and_cuts(kernels, reference, on_gpu, kind, shape, large):
    if large and not on_gpu:
        pytest.skip("too large for the interpreter")
    length = 100 if large else 10 if kind is Convolution else 4
    rows = length + 3  # a run from zeros, a row in no run, and a run that overwrites its own source at once
    layer = kind(rows, *shape)
    layer.states[[0, 6]] = torch.nan  # next to the slot -1, and never read
    table = [[3, length, 1], [2, 0, 5], [0, 2, -1]]
    runs = runs_of(rows, table, {1: (-1, 0), 2: (5, 5), 3: (1, -1), 4: (2, -1), rows - 1: (3, 4)})
    states, expected_states = layer.states.clone(), layer.states.clone()
    whole = layer.run(kernels, states, runs)
    torch.testing.assert_close(whole, layer.run(reference, expected_states, runs), rtol=2e-5, atol=2e-5, equal_nan=True)
    torch.testing.assert_close(states, expected_states, rtol=2e-5, atol=2e-5, equal_nan=True)
    assert whole.isnan().any(dim=1).nonzero().tolist() == [[2]]
    assert stayed_inside(whole)

    rest = layer.run(kernels, states, runs_of(rows - 5, [[0, rows - 5, 2]], {rows - 6: (2, -1)}), slice(5, None))
    assert same_bits(rest, whole[5:])
    assert same_bits(states[2], states[3])


@pytest.mark.parametrize(("kind", "shape", "large"), [CASES[0], (DeltaRule, (1, 1, 12, 5), False), *CASES[5:]])
def test_a_node_has_the_bits_of_its_path_and_a_path_alone_advances_the_state(kernels, on_gpu, kind, shape, large):
    """The known row saves over the state that it started from, which the windows of a later tile of rows reach."""
    if large and not on_gpu:
        pytest.skip("too large for the interpreter")
    parents = random_parents(random.Random(0), 1, 60) if large else [0, 1, 1, 2, 4, 3, 6, 0, 8]
    rows = 1 + len(parents)
    layer, skips = kind(rows, *shape), [0, *(row - parent for row, parent in enumerate(parents))]
    known = layer.states.clone()
    out = layer.run(kernels, known, runs_of(rows, [[0, rows, 1]], {0: (-1, 1)})._replace(skips=ints(skips)))
    for path in leaves_of(parents, 1):
        plain, replayed = layer.states.clone(), known.clone()
        runs = runs_of(1 + len(path), [[0, 1 + len(path), 1]], {len(path): (1, -1)})
        assert same_bits(layer.run(kernels, plain, runs, [0, *path]), out[[0, *path]])
        alone = ints([skip if row in path else -1 for row, skip in enumerate(skips)])
        layer.run(kernels, replayed, runs_of(rows, [[1, rows - 1, 1]], {path[-1]: (1, -1)})._replace(skips=alone))
        assert same_bits(replayed, plain)


def test_the_delta_rule_advances_its_states_to_the_same_bits_without_an_output(kernels):
    layer, runs = DeltaRule(3, 1, 2, 12, 5), runs_of(3, [[0, 3, 1]], {2: (1, -1)})
    answered, silent, x = layer.states.clone(), layer.states.clone(), layer.inputs()
    layer.run(kernels, answered, runs)
    kernels.delta_rule(x, silent, runs, None)
    assert same_bits(silent, answered)
    assert not same_bits(silent, layer.states)
    assert same_bits(x.values, layer.inputs().values)
