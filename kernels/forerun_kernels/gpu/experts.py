"""A mixture of experts, in six or seven launches whose grids depend on shapes alone.

Each of the two products takes a tile of pairs that go to one expert, and finds that expert's weights in a table of
addresses. Their sums are cut into parts as in `products.py`, but the kernel after each adds the parts, in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.activations import gate_arguments, gated
from forerun_kernels.gpu.arithmetic import narrow
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.gpu.products import as_operand, new_operand
from forerun_kernels.gpu.routing import Dispatch, dispatch
from forerun_kernels.gpu.tile_sums import add_parts, constants, halves
from forerun_kernels.gpu.tiles import EXPERT_GATE, EXPERT_JOIN, EXPERT_PROGRAMS, EXPERT_ROWS, EXPERT_SPLIT
from forerun_kernels.protocol import Activation, Routing


class MatrixTable(NamedTuple):
    """One matrix of every expert.

    matrices: held so that the addresses stay valid.
    addresses: int64 [experts, 4], of `TiledMatrix.arrays` and the bias.
    """

    matrices: tuple[TiledMatrix, ...]
    addresses: Tensor


class Experts(NamedTuple):
    gate_ups: MatrixTable
    downs: MatrixTable


def group_experts(gate_ups: Sequence[TiledMatrix], downs: Sequence[TiledMatrix]) -> Experts:
    experts = Experts(_table(gate_ups), _table(downs))
    gate_up, down = gate_ups[0], downs[0]
    if (len(gate_ups), gate_up.outputs, gate_up.inputs) != (len(downs), 2 * down.inputs, down.outputs):
        raise ValueError("each expert needs a matrix [2 * width, hidden] and a matrix [hidden, width]")
    return experts


def mix_experts(
    x: Tensor, logits: Tensor, routing: Routing, experts: object, activation: Activation, out: Tensor
) -> None:
    if not isinstance(experts, Experts):
        raise TypeError("`experts` must come from `group_experts`")
    gate_up, down = (table.matrices[0] for table in experts)
    if not 0 < routing.top_k <= logits.shape[1] == len(experts.downs.matrices):
        raise ValueError("there must be a logit for each expert, and at least `top_k` experts")
    (rows, hidden), top_k = out.shape, routing.top_k
    usual = min(rows * top_k // logits.shape[1], EXPERT_ROWS)
    routes = dispatch(logits, routing, min(matrix.tile_for(usual).rows for matrix in (gate_up, down)))

    parts = _products(as_operand(x, gate_up), experts.gate_ups, routes, sharers=top_k)
    inner = new_operand(rows * top_k, down)
    grid = len(inner), tiles_over(inner.shape[1], EXPERT_GATE.columns)
    sums = parts, len(parts), routes.chosen, experts.gate_ups.addresses
    ending = inner, inner.shape[1], gate_up.row_scales is not None, EXPERT_GATE.columns
    launch(_gate, grid, EXPERT_GATE, *sums, down.inputs, *gate_arguments(activation), *ending)

    parts = _products(inner, experts.downs, routes, sharers=1)
    grid = rows, tiles_over(hidden, EXPERT_JOIN.columns)
    sums = parts, len(parts), routes.chosen, experts.downs.addresses
    sizes = hidden, down.row_scales is not None, EXPERT_JOIN.rows, EXPERT_JOIN.columns
    launch(_join_experts, grid, EXPERT_JOIN, *sums, routes.weights, top_k, out, out.stride(0), *sizes)


def _table(matrices: Sequence[TiledMatrix]) -> MatrixTable:
    kinds = {(matrix.outputs, matrix.inputs, matrix.format, matrix.group_size) for matrix in matrices}
    if len(kinds) != 1 or any(matrix.order is not None for matrix in matrices):
        raise ValueError("experts must agree in shape, format and group size, and their columns cannot have an order")
    addresses = [[0 if part is None else part.data_ptr() for part in (*each.arrays, each.bias)] for each in matrices]
    return MatrixTable(tuple(matrices), torch.tensor(addresses, dtype=torch.int64, device=matrices[0].values.device))


def _products(operand: Tensor, table: MatrixTable, routes: Dispatch, sharers: int) -> Tensor:
    """float32 [parts, pairs, outputs], for `_output`. Each row of `operand` serves `sharers` pairs."""
    matrix, pairs = table.matrices[0], len(routes.pairs)
    tiles, steps = matrix.values.shape[:2]
    part_steps = matrix.steps_for(EXPERT_PROGRAMS // routes.weights.shape[1])
    programs = tiles_over(steps, part_steps) if len(routes.tiles) * tiles < EXPERT_SPLIT else 1
    parts = routes.weights.new_empty(programs, pairs, matrix.outputs)
    work = operand, sharers, routes.pairs, routes.tiles
    weights, tile = (table.addresses, matrix.values, matrix.scales), matrix.tile_for(routes.tile_rows)
    sizes = pairs, matrix.outputs, steps, part_steps
    grid = len(routes.tiles), tiles, programs  # an expert's tiles of pairs run together, and share its weights in L2
    launch(_multiply_experts, grid, tile, *work, *weights, parts, *sizes, *constants(matrix, tile))
    return parts


@kernel("operand")
def _multiply_experts(
    operand: tl.tensor, sharers: tl.int32, pairs: tl.tensor, tiles: tl.tensor,
    addresses: tl.tensor, values: tl.tensor, scales: tl.tensor,
    parts: tl.tensor, count: tl.int32, outputs: tl.int32, steps: tl.int32, part_steps: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """`values` and `scales` come as the first expert's, and give only their types."""
    work = tiles + 3 * tl.program_id(0)
    expert, start, end = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    if start < end:
        entry = addresses + 4 * expert
        own_scales = _follow(entry + 1, scales) if BITS != 0 else None
        taken = start + tl.arange(0, ROWS)[None, :]
        row = tl.load(pairs + taken, taken < end, 0) // sharers
        total = add_parts(
            operand, row, taken < end, _follow(entry, values), own_scales, steps, part_steps,
            ROWS, COLUMNS, DEPTH, STAGES, BITS, FLOATS, GROUP,
        )  # fmt: skip
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        pieces = halves(total) if ROWS > 16 else (total,)
        for piece in tl.static_range(len(pieces)):
            place = start + piece * ROWS // 2 + tl.arange(0, ROWS // len(pieces))[None, :]
            line = (tl.program_id(2) * count + tl.load(pairs + place, place < end, 0)).to(tl.int64)
            tl.store(parts + line * outputs + column, pieces[piece], (place < end) & (column < outputs))


@triton.jit
def _output(
    parts: tl.tensor, count: tl.tensor, stride: tl.tensor, entry: tl.tensor, column: tl.tensor, inside: tl.tensor,
    FLOATS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some outputs of one pair's product, from its parts and its expert's `entry` among the addresses."""
    total = tl.zeros(inside.shape, tl.float32)
    for part in range(count):
        total += tl.load(parts + part * stride + column, inside, 0.0)
    if FLOATS:
        total *= tl.load(tl.load(entry + 2).to(tl.pointer_type(tl.float32)) + column, inside, 0.0)
    return total + tl.load(tl.load(entry + 3).to(tl.pointer_type(tl.float32)) + column, inside, 0.0)


@triton.jit
def _follow(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Each array of a matrix is an allocation of its own, so it is aligned."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@kernel()
def _gate(
    parts: tl.tensor, count: tl.int32, chosen: tl.tensor, addresses: tl.tensor,
    width: tl.int32, kind: tl.int32, alpha: tl.float32, limit: tl.float32,
    operand: tl.tensor, padded: tl.int32, FLOATS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, entry = column < width, addresses + 4 * tl.load(chosen + pair)
    own, stride = parts + pair * 2 * width, tl.num_programs(0).to(tl.int64) * 2 * width
    gate = _output(own, count, stride, entry, column, inside, FLOATS)
    up = _output(own, count, stride, entry, width + column, inside, FLOATS)
    values = tl.where(inside, gated(gate, up, kind, alpha, limit), 0.0)
    tl.store(operand + pair * padded + column, narrow(values, operand.dtype.element_ty), column < padded)


@kernel()
def _join_experts(
    parts: tl.tensor, count: tl.int32, chosen: tl.tensor, addresses: tl.tensor, weights: tl.tensor, top_k: tl.int32,
    out: tl.tensor, stride: tl.int32, hidden: tl.int32,
    FLOATS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, part_stride = tl.zeros((COLUMNS,), tl.float32), tl.num_programs(0).to(tl.int64) * top_k * hidden
    for first in range(0, top_k, RANKS):
        rank = first + tl.arange(0, RANKS)[:, None]
        pair, inside = row * top_k + rank, (rank < top_k) & (column < hidden)[None, :]
        entry = addresses + 4 * tl.load(chosen + pair, rank < top_k, 0)
        results = _output(parts + pair * hidden, count, part_stride, entry, column[None, :], inside, FLOATS)
        total += tl.sum(results * tl.load(weights + pair, rank < top_k, 0.0), 0)
    tl.store(out + row * stride + column, total, column < hidden)
