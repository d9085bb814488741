"""The nonlinear functions, and the kernels that only apply one."""

import math

import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import narrow
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import ELEMENTWISE
from forerun_kernels.protocol import SILU, Activation

_KINDS = "silu", "gelu", "sigmoid", "clamped"
_GELU = tl.constexpr(_KINDS.index("gelu"))
_SIGMOID = tl.constexpr(_KINDS.index("sigmoid"))
_CLAMPED = tl.constexpr(_KINDS.index("clamped"))
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


def glu(gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
    rows, width = out.shape
    operands = gate, gate.stride(0), int(gate.shape[1] > 1), up, up.stride(0), *gate_arguments(activation)
    grid = rows, tiles_over(width, ELEMENTWISE.columns)
    launch(_glu, grid, ELEMENTWISE, *operands, out, out.stride(0), width, ELEMENTWISE.columns)


def soft_cap(x: Tensor, cap: float) -> None:
    rows, width = x.shape
    grid = rows, tiles_over(width, ELEMENTWISE.columns)
    launch(_soft_cap, grid, ELEMENTWISE, x, x.stride(0), float(cap), width, ELEMENTWISE.columns)


def gate_arguments(activation: Activation) -> tuple[int, float, float]:
    """The last three of `gated`."""
    return _KINDS.index(activation.kind), float(activation.alpha), float(activation.limit)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, kind: tl.tensor, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    argument = gate
    if kind == _GELU:
        argument = _GELU_SLOPE * (gate + 0.044715 * gate * gate * gate)
    if kind == _CLAMPED:  # by comparisons, since a minimum would drop a NaN
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        argument = alpha * gate
    return tl.where(kind == _SIGMOID, 1.0, gate) * sigmoid(argument) * up


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of `1 + decay`, which would swamp a small result."""
    decay = tl.exp(-tl.abs(x))
    rounded = 1 + decay
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, decay, tl.log(rounded) * (decay / (rounded - 1)))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where `1 - decay` cancels, Taylor's series takes over."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    size = (1 - decay) / (1 + decay)
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -size, size))


@kernel()
def _glu(
    gate: tl.tensor, gate_stride: tl.int32, gate_step: tl.int32, up: tl.tensor, up_stride: tl.int32,
    kind: tl.int32, alpha: tl.float32, limit: tl.float32,
    out: tl.tensor, out_stride: tl.int32, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    gates = tl.load(gate + row * gate_stride + column * gate_step, inside)
    ups = tl.load(up + row * up_stride + column, inside)
    tl.store(
        out + row * out_stride + column, narrow(gated(gates, ups, kind, alpha, limit), out.dtype.element_ty), inside
    )


@kernel()
def _soft_cap(x: tl.tensor, stride: tl.int32, cap: tl.float32, width: tl.int32, COLUMNS: tl.constexpr) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = x + tl.program_id(0).to(tl.int64) * stride + column
    tl.store(place, cap * _tanh(tl.load(place, column < width) / cap), column < width)
