import copy
import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import silu, softplus

from forerun_kernels.protocol import DeltaInputs, Runs
from test_support.backends import NAMES, back_end
from test_support.kernels import blank, ints, same_bits, stayed_inside, strided
from test_support.tree_kernels import leaves_of, random_parents

ROWS, SLOTS = 24, 6


class Convolution:
    def __init__(self, taps, width):
        self.x, self.weight = strided(torch.randn(ROWS, width)), torch.randn(taps, width)
        self.states, self.width = torch.randn(SLOTS, taps - 1, width), width

    def reordered(self, rows):
        other = copy.copy(self)
        other.x = self.x[rows]
        return other

    def launch(self, kernels, states, runs, out):
        kernels.convolve(self.x, self.weight, states, runs, out)

    def in_float64(self, rows, state):
        """The outputs of some rows, and the state after them."""
        history = torch.cat([state, self.x[rows]]).double()
        mixed = (history.unfold(0, len(self.weight), 1) * self.weight.T).sum(2)
        return silu(mixed), history[-len(state) :]


class Delta:
    def __init__(self, key_heads, heads, key_dim, value_dim):
        self.states, self.width = torch.randn(SLOTS, heads, key_dim, value_dim), heads * value_dim
        widths = key_heads * key_dim, key_heads * key_dim, self.width, heads, heads
        self.x = DeltaInputs(*(strided(torch.randn(ROWS, width)) for width in widths), *torch.rand(2, heads))
        self.x.keys[2], self.x.queries[3] = 0, 1e-4
        self.x.decays[6, 0], self.x.decays[7], self.x.strengths[8], self.x.strengths[9] = 200, -200, 200, -200

    def reordered(self, rows):
        other = copy.copy(self)
        other.x = DeltaInputs(*(part[rows] for part in self.x[:5]), *self.x[5:])
        return other

    def launch(self, kernels, states, runs, out):
        kernels.delta_rule(self.x, states, runs, out)

    def in_float64(self, rows, state):
        x, state, outputs = DeltaInputs(*(part.double() for part in self.x)), state.double(), []
        heads, key_dim, _ = state.shape
        for row in rows:
            pair = torch.stack([x.queries[row], x.keys[row]]).view(2, -1, 1, key_dim)
            pair = pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            query, key = pair.repeat_interleave(heads // pair.shape[1], dim=1)
            state = state * (-x.rates * softplus(x.decays[row] + x.decay_bias)).exp()[:, None, None]
            error = x.values[row].view(heads, 1, -1) - key @ state
            state = state + key.mT @ error * x.strengths[row].sigmoid()[:, None, None]
            outputs.append((query @ state).flatten() * key_dim**-0.5)
        return torch.stack(outputs), state


SHAPES = [(Convolution, 2, 1), (Convolution, 4, 2601), (Convolution, 8, 37)]
SHAPES += [(Delta, 1, 1, 1, 1), (Delta, 2, 4, 19, 83), (Delta, 1, 2, 64, 128)]


@pytest.fixture(params=SHAPES, ids=lambda shape: f"{shape[0].__name__}{shape[1:]}")
def layer(request):
    kind, *shape = request.param
    return kind(*shape)


def runs_of(table, saves, skips=None):
    """saves: the pair of slots of each row that has any. skips: likewise."""
    skips = skips and ints([skips.get(row, 0) for row in range(ROWS)])
    return Runs(ints(table).view(-1, 3), ints([saves.get(row, (-1, -1)) for row in range(ROWS)]), skips)


def follow(kernels, layer, *steps):
    """The outputs and all the states after a call for each (table, saves)."""
    states, out = layer.states.clone(), blank(ROWS, layer.width)
    for step in steps:
        layer.launch(kernels, states, runs_of(*step), out)
    assert stayed_inside(out)
    return out, states


def test_each_run_continues_its_state_and_saves_it_where_it_is_told(kernels, layer):
    table = [(12, 11, -1), (99, 0, 99), (1, 10, 2), (0, 1, 4)]
    out, states = follow(kernels, layer, (table, {0: (4, -1), 2: (-1, 2), 10: (0, 5), 11: (3, 3), 12: (1, -1)}))
    start = [*layer.states, torch.zeros_like(layer.states[0])]
    for first, count, source in table[:1] + table[2:]:
        expected, _ = layer.in_float64(range(first, first + count), start[source])
        torch.testing.assert_close(out[first : first + count].double(), expected, rtol=1e-5, atol=1e-5)
    for slot, first, last, source in (4, 0, 0, 4), (2, 1, 2, 2), (0, 1, 10, 2), (5, 1, 10, 2), (1, 12, 12, -1):
        _, expected = layer.in_float64(range(first, last + 1), start[source])
        torch.testing.assert_close(states[slot].double(), expected, rtol=1e-5, atol=1e-5)
    assert out[[11, 23]].isnan().all(), "rows in no run are left alone"
    assert same_bits(states[3], layer.states[3])


def test_a_run_that_saves_nothing_leaves_every_slot_as_it_was(kernels, layer):
    _, states = follow(kernels, layer, ([(0, 1, 0), (1, 5, 1), (6, 2, -1)], {}), ([], {}))
    assert same_bits(states, layer.states)


@pytest.mark.parametrize("name", NAMES)
def test_cutting_a_run_or_changing_its_company_or_the_threads_changes_no_bit(name, layer):
    whole, whole_states = follow(back_end(name), layer, ([(0, 20, 1)], {19: (1, -1)}))
    for threads, cuts in (1, range(21)), (3, [0, 2, 3, 11, 20]):
        steps = [([(20, 4, 0), (a, b - a, 1)], {b - 1: (-1, 1)}) for a, b in pairwise(cuts)]
        out, states = follow(back_end(name, threads), layer, *steps)
        assert same_bits(out[:20], whole[:20])
        assert same_bits(states, whole_states)


@pytest.mark.parametrize("known", [0, 1, 4])
def test_a_node_has_the_bits_of_its_path_and_a_path_alone_advances_the_state(kernels, layer, known):
    """The known rows save over the state that they started from, which the nodes' windows still reach."""
    first = 2 + known
    parents = random_parents(random.Random(known), first, 16)
    skips = {row: row - 1 - parent for row, parent in enumerate(parents, first)}
    tree = [(2, known + 16, 1)], {first - 1: (-1, 1)} if known else {}, skips
    out, _ = follow(kernels, layer, tree)
    for path in leaves_of(parents, first):
        rows = [*range(2, first), *path]
        plain = [(0, len(rows), 1)], {len(rows) - 1: (1, -1)}
        expected, expected_states = follow(kernels, layer.reordered(rows + [0] * (ROWS - len(rows))), plain)
        assert same_bits(out[rows], expected[: len(rows)])
        alone = {row: skips[row] if row in path else -1 for row in skips}
        _, states = follow(kernels, layer, tree, ([(first, 16, 1)], {path[-1]: (1, -1)}, alone))
        assert same_bits(states, expected_states)


@pytest.mark.parametrize(
    ("message", "table", "saves", "skips"),
    [
        ("skip 2", [(1, 3, 0)], {}, {2: 2}),
        ("skip -2", [(1, 3, 0)], {}, {2: -2}),
        ("skip 1", [(1, 3, 0)], {2: (0, -1)}, {3: 1}),
        ("left out", [(1, 3, 0)], {}, {2: -1}),
        ("two runs", [(1, 3, 0), (3, 1, 1)], {}, None),
    ],
)
def test_a_trees_shape_is_checked(cpu, message, table, saves, skips):
    for layer in Convolution(2, 3), Delta(1, 1, 2, 2):
        with pytest.raises(IndexError, match=message):
            follow(cpu, layer, (table, saves, skips))


@pytest.mark.parametrize("value_dim", [7, 128])
def test_the_delta_rule_reaches_the_same_states_without_outputs(kernels, value_dim):
    layer, step = Delta(2, 2, 33, value_dim), ([(0, 9, 0), (9, 1, 1)], {4: (2, -1), 8: (0, -1), 9: (1, 3)})
    states = layer.states.clone()
    layer.launch(kernels, states, runs_of(*step), None)
    assert same_bits(states, follow(kernels, layer, step)[1])


def test_a_replay_follows_the_runs_as_they_are_by_then(cpu, layer):
    steps = [([(0, 5, -1), (0, 0, 0)], {4: (2, -1)}), ([(9, 2, 0), (5, 3, 2)], {7: (2, 1)})]
    states, out, runs = layer.states.clone(), blank(ROWS, layer.width), runs_of([(0, 0, 0)] * 2, {})
    replay = cpu.capture(lambda: layer.launch(cpu, states, runs, out))
    for step in steps:
        runs.table[:], runs.saves[:] = runs_of(*step)[:2]
        replay()
    expected, expected_states = follow(cpu, layer, *steps)
    assert same_bits(out, expected)
    assert same_bits(states, expected_states)


@pytest.mark.parametrize(
    ("message", "run", "save"),
    [
        ("first row -1", (-1, 2, 0), 0),
        ("first row 24", (24, 1, 0), 0),
        ("run length 5", (20, 5, 0), 0),
        ("run length -1", (3, -1, 0), 0),
        ("slot 6", (0, 2, 6), 0),
        ("slot -2", (0, 2, -2), 0),
        ("slot 7", (0, 2, 0), 7),
    ],
)
def test_a_replay_checks_the_runs(cpu, message, run, save):
    for layer in Convolution(2, 3), Delta(1, 1, 2, 2):
        runs, out = runs_of([(0, 1, 0)], {}), blank(ROWS, layer.width)
        replay = cpu.capture(partial(layer.launch, cpu, layer.states, runs, out))
        replay()
        runs.table[:], runs.saves[:] = runs_of([run], {1: (-1, save)})[:2]
        with pytest.raises(IndexError, match=message):
            replay()
