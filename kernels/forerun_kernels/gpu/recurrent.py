"""The kernels that carry a state along each run of rows.

A program owns some columns of one run's state, so no other program reads or writes them in any slot that it saves to.
It holds one state of the delta rule, so at a tree's next branch it goes down again from the run's latest save.
"""

import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.activations import sigmoid, softplus
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import CONVOLUTIONS, DELTA_RULES, Tile
from forerun_kernels.protocol import DeltaInputs, Runs

_LENGTH_EPS = tl.constexpr(1e-6)
_SKIPS_AT_ONCE = tl.constexpr(128)


def convolve(x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    taps, width = weight.shape
    tile = _deep_enough(CONVOLUTIONS, taps)
    grid = tiles_over(width, tile.columns), len(runs.table)
    operands = x, x.stride(0), weight, weight.stride(0), states, *_with_skips(runs), out, out.stride(0)
    launch(_convolve, grid, tile, *operands, taps, width, tile.rows, tile.columns, tile.depth)


def delta_rule(x: DeltaInputs, states: Tensor, runs: Runs, out: Tensor | None) -> None:
    _, heads, key_dim, value_dim = states.shape
    tile = _deep_enough(DELTA_RULES, key_dim)
    grid = tiles_over(value_dim, tile.columns), heads, len(runs.table)
    by_row = x.queries, x.keys, x.values, x.decays, x.strengths
    operands = *(each for part in by_row for each in (part, part.stride(0))), x.rates, x.decay_bias, states
    ending = (x.values, 0, 0) if out is None else (out, out.stride(0), 1)  # one binary, so the states' bits agree
    sizes = heads * key_dim // x.keys.shape[1], key_dim**-0.5, key_dim, value_dim, tile.columns, tile.depth
    launch(_delta_rule, grid, tile, *operands, *_with_skips(runs), *ending, *sizes)


def _with_skips(runs: Runs) -> Runs:
    """Chains and trees go through one binary, so that their bits agree."""
    return runs._replace(skips=runs.table.new_zeros(len(runs.saves))) if runs.skips is None else runs


def _deep_enough(tiles: tuple[Tile, ...], terms: int) -> Tile:
    if terms > tiles[-1].depth:
        raise ValueError(f"a recurrent kernel sums at most {tiles[-1].depth} terms, not {terms}")
    return next(tile for tile in tiles if tile.depth >= terms)


@kernel()
def _convolve(
    x: tl.tensor, x_stride: tl.int32, weight: tl.tensor, weight_stride: tl.int32,
    states: tl.tensor, table: tl.tensor, saves: tl.tensor, skips: tl.tensor, out: tl.tensor, out_stride: tl.int32,
    taps: tl.int32, width: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Windows are [TAPS, ROWS, COLUMNS]. A row's window, less its oldest tap, is the state after that row."""
    first, count, source = _run(table, tl.program_id(1))
    if count == 0:
        return
    tap, ahead = tl.arange(0, TAPS)[:, None, None], tl.arange(0, ROWS)[None, :, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    used = (tap < taps) & (column < width)
    weights = tl.load(weight + tap * weight_stride + column, used, 0.0)
    earlier = ()  # the latest row first
    for age in tl.static_range(1, TAPS):
        line = states + ((source + 1) * (taps - 1) - age) * width
        stored = column < tl.where((source >= 0) & (age < taps), width, 0)
        earlier += (tl.load(line + column, stored, 0.0),)  # type: ignore[assignment]
    tl.debug_barrier()  # every thread has read the state before any overwrites it
    branches = _branches(skips, first, count)
    for done in range(0, count, ROWS):
        row, present = first + done + ahead, done + ahead < count
        at = done + ahead + tap - (taps - 1)  # from the run's start
        if branches:
            present &= tl.load(skips + row, present, -1) >= 0
            at = done + ahead + 0 * tap
            for hop in tl.static_range(1, TAPS):
                skip = tl.load(skips + first + at, present & (at >= 0), 0)
                at = tl.where(tap + hop < taps, at - 1 - skip, at)
        windows = tl.load(x + (first + at) * x_stride + column, used & present & (at >= 0), 0.0)
        for age in tl.static_range(1, TAPS):
            windows = tl.where((at == -age) & used, earlier[age - 1], windows)
        mixed = tl.sum(windows * weights, 0, keep_dims=True)
        tl.store(out + row * out_stride + column, mixed * sigmoid(mixed), present & (column < width))
        for save in tl.static_range(2):
            slot = tl.load(saves + 2 * row + save, present, -1).to(tl.int64)
            tl.store(states + (slot * (taps - 1) + tap - 1) * width + column, windows, used & (tap > 0) & (slot >= 0))


@kernel("states")
def _delta_rule(
    queries: tl.tensor, query_stride: tl.int32, keys: tl.tensor, key_stride: tl.int32,
    values: tl.tensor, value_stride: tl.int32, decays: tl.tensor, decay_stride: tl.int32,
    strengths: tl.tensor, strength_stride: tl.int32, rates: tl.tensor, decay_bias: tl.tensor,
    states: tl.tensor, table: tl.tensor, saves: tl.tensor, skips: tl.tensor, out: tl.tensor, out_stride: tl.int32,
    answer: tl.int32, group: tl.int32, scale: tl.float32,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The state [DEPTH, COLUMNS] stays in registers. Each row's inputs are fetched while the row before is computed."""
    head = tl.program_id(1)
    first, count, source = _run(table, tl.program_id(2))
    if count == 0:
        return
    line, column = tl.arange(0, DEPTH), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = line < KEY_DIM, column < VALUE_DIM
    key_at, value_at = head // group * KEY_DIM + line, head * VALUE_DIM + column
    inside = in_key[:, None] & in_value[None, :]
    cells = states + (head * KEY_DIM + line[:, None]) * VALUE_DIM + column[None, :]
    slot_stride = tl.num_programs(1) * KEY_DIM * VALUE_DIM
    state = tl.zeros((DEPTH, COLUMNS), tl.float32)
    if source >= 0:
        state = tl.load(cells + source * slot_stride, inside, 0.0)
    rate, bias = tl.load(rates + head), tl.load(decay_bias + head)

    # `source` holds the state after the row `saved`. Rows before `wanted` are done, and are only passed through again.
    row, end, saved, branches = first, first + count, first - 1, _branches(skips, first, count)
    if branches:
        row = _next_row(skips, saved, end)
    wanted, fetched = row, tl.minimum(row, end - 1)
    query = tl.load(queries + fetched * query_stride + key_at, in_key, 0.0)
    key = tl.load(keys + fetched * key_stride + key_at, in_key, 0.0)
    value = tl.load(values + fetched * value_stride + value_at, in_value, 0.0)
    decay = tl.load(decays + fetched * decay_stride + head)
    strength = tl.load(strengths + fetched * strength_stride + head)
    while row < end:
        fresh, next_row, parent = row == wanted, row + 1, row
        if branches:
            wanted = _next_row(skips, tl.maximum(row, wanted - 1), end)
            next_row = wanted
            if wanted < end:
                next_row, parent = _climb(skips, wanted, row)
                if parent != row:
                    next_row, parent = _climb(skips, next_row, saved)
        else:
            wanted = next_row
        following = tl.minimum(next_row, end - 1)
        one_slot, other_slot = tl.load(saves + 2 * row).to(tl.int64), tl.load(saves + 2 * row + 1).to(tl.int64)
        next_query = tl.load(queries + following * query_stride + key_at, in_key, 0.0)
        next_key = tl.load(keys + following * key_stride + key_at, in_key, 0.0)
        next_value = tl.load(values + following * value_stride + value_at, in_value, 0.0)
        next_decay = tl.load(decays + following * decay_stride + head)
        next_strength = tl.load(strengths + following * strength_stride + head)

        direction = _direction(key)[:, None]
        state *= tl.exp(-rate * softplus(decay + bias))
        state += direction * ((value - tl.sum(direction * state, 0)) * sigmoid(strength))[None, :]
        if (answer != 0) & fresh:
            result = tl.sum(_direction(query)[:, None] * state, 0) * scale
            tl.store(out + row * out_stride + value_at, result, in_value)
        if one_slot >= 0:
            tl.store(cells + one_slot * slot_stride, state, inside)
        if other_slot >= 0:
            tl.store(cells + other_slot * slot_stride, state, inside)
        if (one_slot >= 0) | (other_slot >= 0):
            saved, source = row, tl.maximum(one_slot, other_slot)
        if parent != row:
            tl.debug_barrier()  # every thread has made its part of that save
            state = tl.zeros((DEPTH, COLUMNS), tl.float32)
            if source >= 0:
                state = tl.load(cells + source * slot_stride, inside, 0.0)
        row = next_row
        query, key, value, decay, strength = next_query, next_key, next_value, next_decay, next_strength


@triton.jit
def _run(table: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = table + 3 * index
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2).to(tl.int64)


@triton.jit
def _branches(skips: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether a run is anything but a chain of all its rows."""
    found = tl.zeros((_SKIPS_AT_ONCE,), tl.int32)
    for done in range(0, count, _SKIPS_AT_ONCE):
        at = done + tl.arange(0, _SKIPS_AT_ONCE)
        found |= tl.abs(tl.load(skips + first + at, at < count, 0))
    return tl.max(found, 0) > 0


@triton.jit
def _next_row(skips: tl.tensor, row: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The first after `row` that is not left out, or `end`."""
    row += 1
    while tl.load(skips + row, row < end, 0) < 0:
        row += 1
    return row


@triton.jit
def _climb(skips: tl.tensor, row: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The earliest of `row` and its ancestors that comes after `limit`, and that one's parent."""
    parent = row - 1 - tl.load(skips + row)
    while parent > limit:
        row = parent
        parent = row - 1 - tl.load(skips + row)
    return row, parent


@triton.jit
def _direction(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + _LENGTH_EPS)
