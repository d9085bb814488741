"""The kernels that read a `TiledMatrix`: the matrix product and the embedding.

An output is the sum, in order, of parts that the weight's shape fixes. With few rows each part has a program of
its own and a second kernel adds them; with many, one program adds them as it goes. The bits are the same.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import narrow
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.gpu.tile_sums import add_parts, constants, group_of, scale_and_zero
from forerun_kernels.gpu.tiles import ELEMENTWISE, PRODUCT_PROGRAMS


def linear(x: Tensor, matrix: TiledMatrix, out: Tensor, add: bool = False) -> None:
    rows, outputs, tile = len(x), matrix.outputs, matrix.tile
    tiles, steps = matrix.values.shape[:2]
    row_tiles = tiles_over(rows, tile.rows)
    programs = tiles_over(steps, matrix.part_steps) if 2 * row_tiles * tiles <= PRODUCT_PROGRAMS else 1
    parts = x.new_empty(programs, rows, outputs) if programs > 1 else out
    ending = matrix.bias, out, out.stride(0), int(add)
    operands = rounded_operand(x, matrix), *matrix.arrays, matrix.group_size
    sizes = rows, outputs, steps, matrix.part_steps
    launch(_multiply, (row_tiles, tiles, programs), tile, *operands, parts, *ending, *sizes, *constants(matrix))
    if programs > 1:
        grid = rows, tiles_over(outputs, ELEMENTWISE.columns)
        launch(_join, grid, ELEMENTWISE, parts, *ending, programs, outputs, ELEMENTWISE.columns)


def embed(table: TiledMatrix, tokens: Tensor, out: Tensor) -> None:
    if table.order is not None:
        raise ValueError("a table's columns cannot have an order")
    if table.row_scales is not None:
        raise ValueError("a table cannot be of minifloats")
    grid = len(out), tiles_over(table.inputs, ELEMENTWISE.columns)
    weight = table.values, table.scales, table.group_size
    sizes = table.inputs, table.values.shape[1], table.tile.columns, table.tile.depth
    launch(_embed, grid, ELEMENTWISE, *weight, tokens, out, out.stride(0), *sizes, table.bits, ELEMENTWISE.columns)


def new_operand(rows: int, matrix: TiledMatrix) -> Tensor:
    """Room for rows as the tensor cores take them: aligned, and padded to whole steps."""
    width = matrix.values.shape[1] * matrix.tile.depth
    return matrix.values.new_empty(rows, width, dtype=torch.bfloat16 if matrix.bits else matrix.values.dtype)


def rounded_operand(x: Tensor, matrix: TiledMatrix) -> Tensor:
    """x in the matrix's order, rounded, and padded with zeros."""
    operand = new_operand(len(x), matrix)
    width = operand.shape[1]
    grid = len(x), tiles_over(width, ELEMENTWISE.columns)
    source = x, x.stride(0), matrix.order, matrix.inputs if matrix.order is None else len(matrix.order)
    launch(_round, grid, ELEMENTWISE, *source, operand, width, matrix.order is not None, ELEMENTWISE.columns)
    return operand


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


@kernel("operand", "values", "scales", "row_scales")
def _multiply(
    operand: tl.tensor, values: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    group_size: tl.int32, parts: tl.tensor, bias: tl.tensor, out: tl.tensor, stride: tl.int32, add: tl.int32,
    rows: tl.int32, outputs: tl.int32, steps: tl.int32, part_steps: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    BITS: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    tile, part = tl.program_id(1).to(tl.int64), tl.program_id(2)
    total = add_parts(
        tl.zeros((ROWS, COLUMNS), tl.float32), operand, row, row < rows,
        values, scales, row_scales, group_size, steps, part_steps, ROWS, COLUMNS, DEPTH, STAGES, BITS, STRIP,
    )  # fmt: skip

    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < outputs)
    if tl.num_programs(2) == 1:
        _finish(total, tl.load(bias + column, column < outputs), out + row * stride + column, inside, add)
    else:
        tl.store(parts + (part * rows + row) * outputs + column, total, inside)


@kernel()
def _join(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, stride: tl.int32, add: tl.int32,
    count: tl.int32, outputs: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < outputs
    total = tl.zeros((COLUMNS,), tl.float32)
    for part in range(count):
        total += tl.load(parts + (part * tl.num_programs(0) + row) * outputs + column, inside)
    _finish(total, tl.load(bias + column, inside), out + row * stride + column, inside, add)


@triton.jit
def _finish(total: tl.tensor, bias: tl.tensor, out: tl.tensor, inside: tl.tensor, add: tl.tensor) -> None:
    total += bias
    if add != 0:
        total += tl.load(out, inside)
    tl.store(out, total, inside)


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
    index = ((tile * steps + at // depth) * columns + column) * depth + at % depth
    if BITS == 4:
        weights = (tl.load(values + index // 2, inside).to(tl.int32) >> at % 2 * 4 & 15).to(tl.float32)
    else:
        weights = tl.load(values + index, inside).to(tl.float32)
    if BITS != 0:
        group = group_of(tile, at, steps * depth, group_size) * columns + column
        scale, zero = scale_and_zero(tl.load(scales + group, inside))
        weights = (weights - zero.to(tl.float32)) * scale
    tl.store(out + row * stride + at, weights, inside)
