"""The kernels that carry a state from row to row."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from forerun_kernels.protocol import DeltaInputs, Runs
from forerun_kernels.reference.arithmetic import Floats, exp, sigmoid, softplus, total

_LENGTH_EPS = 1e-6


def convolve(x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    def advance(row: int, state: Floats) -> Floats:
        window = np.concatenate([state, x.numpy()[row, None]])
        mixed = total(window * weight.numpy())
        out.numpy()[row] = mixed * sigmoid(mixed)
        return window[1:]

    _follow(runs, states, advance)


def delta_rule(x: DeltaInputs, states: Tensor, runs: Runs, out: Tensor | None) -> None:
    _, heads, key_dim, value_dim = states.shape

    def direction(row: Tensor) -> Floats:
        """[key_dim, value heads, 1]."""
        vectors = row.numpy().reshape(-1, key_dim).T
        vectors = vectors / np.sqrt(total(vectors * vectors) + _LENGTH_EPS)
        return vectors.repeat(heads // vectors.shape[1], axis=1)[..., None]

    def advance(row: int, state: Floats) -> Floats:
        kept = exp(-x.rates.numpy() * softplus(x.decays.numpy()[row] + x.decay_bias.numpy()))
        key, memory = direction(x.keys[row]), state.swapaxes(0, 1) * kept[:, None]
        error = x.values.numpy()[row].reshape(heads, value_dim) - total(key * memory)
        memory = memory + key * (error * sigmoid(x.strengths.numpy()[row])[:, None])
        if out is not None:
            out.numpy()[row] = total(direction(x.queries[row]) * memory).ravel() * key_dim**-0.5
        return memory.swapaxes(0, 1)

    _follow(runs, states, advance)


def _follow(runs: Runs, states: Tensor, advance: Callable[[int, Floats], Floats]) -> None:
    slots = states.numpy()
    skips = [0] * len(runs.saves) if runs.skips is None else runs.skips.tolist()
    for first, count, source in runs.table.tolist():
        rows = [row for row in range(first, first + count) if skips[row] >= 0]
        last_children = {row - 1 - skips[row]: row for row in rows}
        after = {first - 1: np.zeros_like(slots[0]) if source < 0 or not count else slots[source]}
        for row in rows:
            parent = row - 1 - skips[row]
            after[row] = advance(row, after.pop(parent) if last_children[parent] == row else after[parent])
            slots[[slot for slot in runs.saves[row].tolist() if slot >= 0]] = after[row]
