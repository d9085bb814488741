"""The kernels in which a program sees one row."""

import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import narrow
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import ELEMENTWISE, HEAD_NORM, NORM


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    launch(_rms_norm, (len(x),), NORM, x, x.stride(0), weight, eps, out, out.stride(0), x.shape[1], NORM.columns)


def norm_heads(x: Tensor, weight: Tensor, eps: float) -> None:
    grid = len(x), x.shape[1] // len(weight)
    launch(_rms_norm, grid, HEAD_NORM, x, x.stride(0), weight, eps, x, x.stride(0), len(weight), HEAD_NORM.columns)


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor, head_dim: int = 0) -> None:
    half = cos_sin.shape[1] // 2
    head_dim = head_dim or 2 * half
    pairs = x.shape[1] // head_dim * half
    grid = len(x), tiles_over(pairs, ELEMENTWISE.columns)
    launch(_rotate, grid, ELEMENTWISE, x, x.stride(0), positions, cos_sin, pairs, half, head_dim, ELEMENTWISE.columns)


def scale(x: Tensor, factor: float, out: Tensor, add: bool = False) -> None:
    rows, width = out.shape
    grid = rows, tiles_over(width, ELEMENTWISE.columns)
    ending = out, out.stride(0), int(add), width, ELEMENTWISE.columns
    launch(_scale, grid, ELEMENTWISE, x, x.stride(0), float(factor), *ending)


def take_rows(x: Tensor, index: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    grid = rows, tiles_over(width, ELEMENTWISE.columns)
    launch(_take_rows, grid, ELEMENTWISE, x, x.stride(0), index, out, out.stride(0), width, ELEMENTWISE.columns)


def put_rows(x: Tensor, index: Tensor, out: Tensor) -> None:
    rows, width = x.shape
    grid = rows, tiles_over(width, ELEMENTWISE.columns)
    launch(_put_rows, grid, ELEMENTWISE, x, x.stride(0), index, out, out.stride(0), width, ELEMENTWISE.columns)


@kernel()
def _rms_norm(
    x: tl.tensor, x_stride: tl.int32, weight: tl.tensor, eps: tl.float32,
    out: tl.tensor, out_stride: tl.int32, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source, target = x + row * x_stride + head * width, out + row * out_stride + head * width
    squares = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(source + column, column < width, 0.0)
        squares += values * values
    scale = 1 / tl.sqrt_rn(tl.sum(squares, 0) / width + eps)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = column < width
        values = tl.load(source + column, inside)
        tl.store(
            target + column, narrow(values * scale * tl.load(weight + column, inside), out.dtype.element_ty), inside
        )


@kernel()
def _rotate(
    x: tl.tensor, stride: tl.int32, positions: tl.tensor, cos_sin: tl.tensor,
    pairs: tl.int32, half: tl.int32, head_dim: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    pair = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = pair < pairs
    angle = cos_sin + tl.load(positions + row).to(tl.int64) * 2 * half + pair % half
    cos, sin = tl.load(angle, inside), tl.load(angle + half, inside)
    place = x + row * stride + pair // half * head_dim + pair % half
    first, second = tl.load(place, inside), tl.load(place + half, inside)
    tl.store(place, first * cos - second * sin, inside)
    tl.store(place + half, second * cos + first * sin, inside)


@kernel()
def _scale(
    x: tl.tensor, x_stride: tl.int32, factor: tl.float32,
    out: tl.tensor, out_stride: tl.int32, add: tl.int32, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    values = tl.load(x + row * x_stride + column, inside) * factor
    if add != 0:
        values += tl.load(out + row * out_stride + column, inside)
    tl.store(out + row * out_stride + column, values, inside)


@kernel()
def _take_rows(
    x: tl.tensor, x_stride: tl.int32, index: tl.tensor,
    out: tl.tensor, out_stride: tl.int32, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + tl.load(index + row).to(tl.int64) * x_stride + column, column < width)
    tl.store(out + row * out_stride + column, values, column < width)


@kernel()
def _put_rows(
    x: tl.tensor, x_stride: tl.int32, index: tl.tensor,
    out: tl.tensor, out_stride: tl.int32, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target = tl.load(index + row).to(tl.int64)
    if target >= 0:
        values = tl.load(x + row * x_stride + column, column < width)
        tl.store(out + target * out_stride + column, values, column < width)
