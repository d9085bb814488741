"""The kernels that read a `TiledMatrix`: the matrix product and the embedding.

An output is the sum, in order, of parts that the weight's shape fixes. With few rows each part has a program of
its own, and whichever ends last adds them; with many, one program adds them as it goes. The bits are the same.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import narrow
from forerun_kernels.gpu.codes import scale_and_zero
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.gpu.tile_sums import add_parts, constants, group_of, halves
from forerun_kernels.gpu.tiles import ELEMENTWISE, PRODUCT_PROGRAMS


def linear(x: Tensor, matrix: TiledMatrix, out: Tensor, add: bool = False) -> None:
    rows, tile = len(x), matrix.tile_for(len(x))
    tiles, steps = matrix.values.shape[:2]
    row_tiles = tiles_over(rows, tile.rows)
    programs = tiles_over(steps, matrix.part_steps) if 2 * row_tiles * tiles <= PRODUCT_PROGRAMS else 1
    parts = out.new_empty(tiles if programs > 1 else 1, programs, rows, tile.columns)
    operands = as_operand(x, matrix), *matrix.arrays, parts, _arrivals(out.device)
    ending = matrix.bias, out, out.stride(0), int(add)
    sizes = rows, matrix.outputs, steps, matrix.part_steps
    launch(_multiply, (row_tiles, tiles, programs), tile, *operands, *ending, *sizes, *constants(matrix, tile))


def embed(table: TiledMatrix, tokens: Tensor, out: Tensor) -> None:
    if table.order is not None:
        raise ValueError("a table's columns cannot have an order")
    if table.row_scales is not None:
        raise ValueError("a table cannot be of minifloats")
    grid = len(out), tiles_over(table.inputs, ELEMENTWISE.columns)
    weight = table.values, table.scales, table.group_size
    sizes = table.inputs, table.values.shape[1], table.tile.columns, table.tile.depth
    launch(_embed, grid, ELEMENTWISE, *weight, tokens, out, out.stride(0), *sizes, table.bits, ELEMENTWISE.columns)


def input_dtype(matrix: TiledMatrix) -> torch.dtype:
    fits = matrix.order is None and matrix.inputs % matrix.tile.depth == 0
    return _operand_dtype(matrix) if fits else torch.float32


def new_operand(rows: int, matrix: TiledMatrix) -> Tensor:
    """Room for rows as the tensor cores take them: aligned, and padded to whole steps."""
    return matrix.values.new_empty(rows, matrix.values.shape[1] * matrix.tile.depth, dtype=_operand_dtype(matrix))


def as_operand(x: Tensor, matrix: TiledMatrix) -> Tensor:
    """x in the matrix's order, rounded, and padded with zeros."""
    if x.dtype != torch.float32:
        if x.dtype != input_dtype(matrix) or not x.is_contiguous() or x.shape[1] != matrix.inputs:
            raise ValueError("inputs that are not float32 must be whole rows of the matrix's `input_dtype`")
        return x
    operand = new_operand(len(x), matrix)
    width = operand.shape[1]
    grid = len(x), tiles_over(width, ELEMENTWISE.columns)
    source = x, x.stride(0), matrix.order, matrix.inputs if matrix.order is None else len(matrix.order)
    launch(_round, grid, ELEMENTWISE, *source, operand, width, matrix.order is not None, ELEMENTWISE.columns)
    return operand


def _operand_dtype(matrix: TiledMatrix) -> torch.dtype:
    return torch.bfloat16 if matrix.bits else matrix.values.dtype


@cache
def _arrivals(device: torch.device) -> Tensor:
    """For each tile, how many of its parts are done. Products run one at a time, and each leaves zeros."""
    return torch.zeros(PRODUCT_PROGRAMS, dtype=torch.int32, device=device)


@kernel()
def _round(
    x: tl.tensor, stride: tl.int32, order: tl.tensor, used: tl.int32,
    operand: tl.tensor, width: tl.int32, ORDERED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.load(order + column, column < used, 0) if ORDERED else column
    values = tl.load(x + row * stride + source, column < used, 0.0)
    tl.store(operand + row * width + column, narrow(values, operand.dtype.element_ty), column < width)


@kernel("operand", "values", "scales", "parts")
def _multiply(
    operand: tl.tensor, values: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    parts: tl.tensor, arrivals: tl.tensor, bias: tl.tensor, out: tl.tensor, stride: tl.int32, add: tl.int32,
    rows: tl.int32, outputs: tl.int32, steps: tl.int32, part_steps: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    first, tile, count = tl.program_id(0) * ROWS, tl.program_id(1), tl.num_programs(2)
    row = first + tl.arange(0, ROWS)[None, :]
    total = add_parts(
        operand, row, row < rows, values, scales, steps, part_steps, ROWS, COLUMNS, DEPTH, STAGES, BITS, FLOATS, GROUP
    )
    parts += tile * count * rows * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    is_last = count == 1
    if count > 1:
        tl.store(parts + (tl.program_id(2) * rows + row) * COLUMNS, total, row < rows)
        tl.debug_barrier()  # one thread then releases the stores of all, and acquires the other programs' for all
        counter = arrivals + tile * tl.num_programs(0) + tl.program_id(0)
        is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == count - 1
        tl.store(counter, 0, is_last)
    if is_last:
        pieces = halves(total) if ROWS > 16 else (total,)
        for piece in tl.static_range(len(pieces)):
            _finish(pieces[piece], first + piece * ROWS // 2, parts, row_scales, bias, out, stride, add, rows, outputs)


@triton.jit
def _finish(
    total: tl.tensor, first: tl.tensor, parts: tl.tensor, row_scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, stride: tl.tensor, add: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
) -> None:  # fmt: skip
    """For the rows from `first` on. `total` is their whole sum, unless that is in `parts`."""
    COLUMNS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    row, column = first + tl.arange(0, ROWS)[None, :], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    if tl.num_programs(2) > 1:
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for part in tl.range(tl.num_programs(2), num_stages=1, loop_unroll_factor=4 if ROWS == 16 else 2):
            total += tl.load(parts + (part * rows + row) * COLUMNS, row < rows, 0.0, cache_modifier=".cg")
    if row_scales is not None:
        total *= tl.load(row_scales + column)
    total += tl.load(bias + column, column < outputs)
    place, inside = out + row.to(tl.int64) * stride + column, (row < rows) & (column < outputs)
    if add != 0:
        total += tl.load(place, inside)
    tl.store(place, total, inside)


@kernel()
def _embed(
    values: tl.tensor, scales: tl.tensor, group_size: tl.int32,
    tokens: tl.tensor, out: tl.tensor, stride: tl.int32,
    inputs: tl.int32, steps: tl.int32, columns: tl.int32, depth: tl.int32, BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = at < inputs
    token = tl.load(tokens + row).to(tl.int64)
    tile, column = token // columns, token % columns
    strip = depth * BITS // 16 if BITS != 0 else depth
    stored = tl.load(values + ((tile * steps + at // depth) * columns + column) * strip + at % strip, inside)
    if BITS == 0:
        weights = stored.to(tl.float32)
    else:
        weights = (stored.to(tl.int32) >> at % depth // strip * BITS & 2**BITS - 1).to(tl.float32)
        group = group_of(tile, at, steps * depth, group_size) * columns + column
        scale, zero = scale_and_zero(tl.load(scales + group, inside))
        weights = (weights - zero.to(tl.float32)) * scale
    tl.store(out + row * stride + at, weights, inside)
