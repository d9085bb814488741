"""The kernels that carry a state along each run of rows.

A program owns some columns of one run's state, so no other program reads or writes them in any slot that it saves to.
"""

import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.activations import sigmoid, softplus
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import CONVOLUTIONS, DELTA_RULES, Tile
from forerun_kernels.protocol import DeltaInputs, Runs

_LENGTH_EPS = tl.constexpr(1e-6)


def convolve(x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    taps, width = weight.shape
    tile = _deep_enough(CONVOLUTIONS, taps)
    grid = tiles_over(width, tile.columns), len(runs.table)
    operands = x, x.stride(0), weight, weight.stride(0), states, *runs, out, out.stride(0)
    launch(_convolve, grid, tile, *operands, taps, width, tile.rows, tile.columns, tile.depth)


def delta_rule(x: DeltaInputs, states: Tensor, runs: Runs, out: Tensor | None) -> None:
    _, heads, key_dim, value_dim = states.shape
    tile = _deep_enough(DELTA_RULES, key_dim)
    grid = tiles_over(value_dim, tile.columns), heads, len(runs.table)
    by_row = x.queries, x.keys, x.values, x.decays, x.strengths
    operands = *(each for part in by_row for each in (part, part.stride(0))), x.rates, x.decay_bias, states, *runs
    ending = (x.values, 0, 0) if out is None else (out, out.stride(0), 1)  # one binary, so the states' bits agree
    sizes = heads * key_dim // x.keys.shape[1], key_dim**-0.5, key_dim, value_dim, tile.columns, tile.depth
    launch(_delta_rule, grid, tile, *operands, *ending, *sizes)


def _deep_enough(tiles: tuple[Tile, ...], terms: int) -> Tile:
    if terms > tiles[-1].depth:
        raise ValueError(f"a recurrent kernel sums at most {tiles[-1].depth} terms, not {terms}")
    return next(tile for tile in tiles if tile.depth >= terms)


@kernel()
def _convolve(
    x: tl.tensor, x_stride: tl.int32, weight: tl.tensor, weight_stride: tl.int32,
    states: tl.tensor, table: tl.tensor, saves: tl.tensor, out: tl.tensor, out_stride: tl.int32,
    taps: tl.int32, width: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Windows are [TAPS, ROWS, COLUMNS]. A row's window, less its oldest tap, is the state after that row."""
    tl.static_assert(ROWS >= TAPS - 1, "only the first tile of rows may read the state, which a save can overwrite")
    first, count, source = _run(table, tl.program_id(1))
    tap, ahead = tl.arange(0, TAPS)[:, None, None], tl.arange(0, ROWS)[None, :, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    used = (tap < taps) & (column < width)
    weights = tl.load(weight + tap * weight_stride + column, used, 0.0)
    earliest = tl.where(source >= 0, 1 - taps, 0)
    for done in range(0, count, ROWS):
        row, present = first + done + ahead, done + ahead < count
        at = done + ahead + tap - (taps - 1)  # from the run's start
        line = tl.where(at >= 0, x + (first + at) * x_stride, states + ((source + 1) * (taps - 1) + at) * width)
        windows = tl.load(line + column, used & present & (at >= earliest), 0.0)
        mixed = tl.sum(windows * weights, 0, keep_dims=True)
        tl.store(out + row * out_stride + column, mixed * sigmoid(mixed), present & (column < width))
        tl.debug_barrier()  # every thread has read the state before any overwrites it
        for save in tl.static_range(2):
            slot = tl.load(saves + 2 * row + save, present, -1).to(tl.int64)
            tl.store(states + (slot * (taps - 1) + tap - 1) * width + column, windows, used & (tap > 0) & (slot >= 0))


@kernel("states")
def _delta_rule(
    queries: tl.tensor, query_stride: tl.int32, keys: tl.tensor, key_stride: tl.int32,
    values: tl.tensor, value_stride: tl.int32, decays: tl.tensor, decay_stride: tl.int32,
    strengths: tl.tensor, strength_stride: tl.int32, rates: tl.tensor, decay_bias: tl.tensor,
    states: tl.tensor, table: tl.tensor, saves: tl.tensor, out: tl.tensor, out_stride: tl.int32, answer: tl.int32,
    group: tl.int32, scale: tl.float32,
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

    query = tl.load(queries + first * query_stride + key_at, in_key, 0.0)
    key = tl.load(keys + first * key_stride + key_at, in_key, 0.0)
    value = tl.load(values + first * value_stride + value_at, in_value, 0.0)
    decay = tl.load(decays + first * decay_stride + head)
    strength = tl.load(strengths + first * strength_stride + head)
    for done in range(count):
        row, following = first + done, first + tl.minimum(done + 1, count - 1)
        one_slot, other_slot = tl.load(saves + 2 * row).to(tl.int64), tl.load(saves + 2 * row + 1).to(tl.int64)
        next_query = tl.load(queries + following * query_stride + key_at, in_key, 0.0)
        next_key = tl.load(keys + following * key_stride + key_at, in_key, 0.0)
        next_value = tl.load(values + following * value_stride + value_at, in_value, 0.0)
        next_decay = tl.load(decays + following * decay_stride + head)
        next_strength = tl.load(strengths + following * strength_stride + head)

        direction = _direction(key)[:, None]
        state *= tl.exp(-rate * softplus(decay + bias))
        state += direction * ((value - tl.sum(direction * state, 0)) * sigmoid(strength))[None, :]
        if answer != 0:
            result = tl.sum(_direction(query)[:, None] * state, 0) * scale
            tl.store(out + row * out_stride + value_at, result, in_value)
        if one_slot >= 0:
            tl.store(cells + one_slot * slot_stride, state, inside)
        if other_slot >= 0:
            tl.store(cells + other_slot * slot_stride, state, inside)
        query, key, value, decay, strength = next_query, next_key, next_value, next_decay, next_strength


@triton.jit
def _run(table: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = table + 3 * index
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2).to(tl.int64)


@triton.jit
def _direction(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + _LENGTH_EPS)
