"""The checked arguments of the kernels that carry a state, as the fields of their structs in csrc/operations.h."""

import torch
from torch import Tensor

from forerun_kernels.cpu.arguments import address, matrix_shape, view
from forerun_kernels.protocol import DeltaInputs, Runs

_MOST_TAPS = 8  # as `kMostTaps`
_NO_VIEW = 0, 0, 0, 0


def convolve_fields(x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> tuple[object, ...]:
    _, rows, width, _ = source = view("x", x)
    _, taps, _, _ = weights = view("weight", weight, width=width)
    if not 2 <= taps <= _MOST_TAPS:
        raise ValueError(f"a convolution has 2 to {_MOST_TAPS} taps, not {taps}")
    stored = address("states", states, torch.float32, *states.shape[:1], taps - 1, width)
    result = view("out", out, rows, width)
    if rows and width and result[0] == source[0]:
        raise ValueError("a convolution cannot work in place")
    return source, weights, stored, len(states), _run_fields(runs, rows), result


def delta_rule_fields(x: DeltaInputs, states: Tensor, runs: Runs, out: Tensor | None) -> tuple[object, ...]:
    if states.dim() != 4 or 0 in states.shape[1:]:
        raise ValueError(f"states has shape {list(states.shape)}, not [slots, value_heads, key_dim, value_dim]")
    _, heads, key_dim, value_dim = states.shape
    _, rows, width, _ = keys = view("keys", x.keys)
    if width == 0 or width % key_dim or heads % (width // key_dim):
        raise ValueError(f"keys of {width} are not whole heads of {key_dim} that share {heads} value heads evenly")
    return (
        view("queries", x.queries, rows, width),
        keys,
        view("values", x.values, rows, heads * value_dim),
        view("decays", x.decays, rows, heads),
        view("strengths", x.strengths, rows, heads),
        address("rates", x.rates, torch.float32, heads),
        address("decay_bias", x.decay_bias, torch.float32, heads),
        address("states", states, torch.float32, *states.shape),
        *states.shape,
        _run_fields(runs, rows),
        _NO_VIEW if out is None else view("out", out, rows, heads * value_dim),
    )


def _run_fields(runs: Runs, rows: int) -> tuple[int, ...]:
    count, _ = matrix_shape("table", runs.table)
    table = address("table", runs.table, torch.int32, count, 3)
    skips = 0 if runs.skips is None else address("skips", runs.skips, torch.int32, rows)
    return table, count, address("saves", runs.saves, torch.int32, rows, 2), skips
