"""The sums of one tile of a matrix product, for each format of `TiledMatrix`.

Codes become bfloat16 in registers, exactly, and their scales multiply the float32 products afterwards.
"""

import triton
import triton.language as tl

from forerun_kernels.gpu.arithmetic import add_product
from forerun_kernels.gpu.matrix import TiledMatrix


def constants(matrix: TiledMatrix) -> tuple[int, ...]:
    """The last arguments of `add_parts`."""
    tile = matrix.tile
    return tile.rows, tile.columns, tile.depth, tile.stages, matrix.bits, matrix.strip


@triton.jit
def add_parts(
    total: tl.tensor, operand: tl.tensor, row: tl.tensor, present: tl.tensor,
    values: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    group_size: tl.tensor, steps: tl.tensor, part_steps: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    BITS: tl.constexpr, STRIP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add this program's parts in order. The grid's second axis is the tile of outputs, and its third deals the parts.

    total: [ROWS, COLUMNS]. row, present: [ROWS, 1], the rows of `operand` to take.
    """
    tile, column = tl.program_id(1).to(tl.int64), tl.arange(0, COLUMNS)
    left = operand + row * steps * DEPTH
    for start in range(tl.program_id(2) * part_steps, steps, tl.num_programs(2) * part_steps):
        subtotal = tl.zeros((ROWS, COLUMNS), tl.float32)
        # Given here, the stages also fetch the scales ahead, and not only the operands of the tensor cores.
        for step in tl.range(start, tl.minimum(start + part_steps, steps), num_stages=STAGES):
            index = tile * steps + step
            if STRIP != 0:
                for strip in tl.static_range(DEPTH // STRIP):
                    at = step * DEPTH + strip * STRIP
                    x = tl.load(left + at + tl.arange(0, STRIP)[None, :], present, 0.0)
                    codes = _codes(values, index * (DEPTH // STRIP) + strip, COLUMNS, STRIP, BITS)
                    if BITS == 8:
                        scale = tl.load(scales + group_of(tile, at, steps * DEPTH, group_size) * COLUMNS + column)
                    else:
                        both = tl.load(scales + (index * (DEPTH // STRIP // 2) + strip // 2) * COLUMNS + column)
                        scale = (both >> strip % 2 * 16 << 16).to(tl.float32, bitcast=True)
                    subtotal = _add_scaled(subtotal, x, _minifloats(codes, BITS), scale)
            else:
                x = tl.load(left + step * DEPTH + tl.arange(0, DEPTH)[None, :], present, 0.0)
                if BITS == 0:
                    within = tl.arange(0, DEPTH)[:, None] + column[None, :] * DEPTH
                    subtotal = add_product(subtotal, x, tl.load(values + index * COLUMNS * DEPTH + within))
                else:
                    group = group_of(tile, step * DEPTH, steps * DEPTH, group_size) * COLUMNS + column
                    scale, zero = scale_and_zero(tl.load(scales + group))
                    levels = _levels(_codes(values, index, COLUMNS, DEPTH, BITS), zero, BITS)
                    subtotal = _add_scaled(subtotal, x, levels, scale)
        if STRIP != 0:
            subtotal *= tl.load(row_scales + tile * COLUMNS + column)[None, :]
        total += subtotal
    return total


@triton.jit
def group_of(tile: tl.tensor, at: tl.tensor, width: tl.tensor, group_size: tl.tensor) -> tl.tensor:
    """Which row of a matrix's scales holds input `at` of this tile of outputs."""
    return tile * ((width + group_size - 1) // group_size) + at // group_size


@triton.jit
def scale_and_zero(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), word >> 16


@triton.jit
def _codes(
    values: tl.tensor, index: tl.tensor, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """int32 [COLUMNS, DEPTH], each with a code in its top bits and anything below them."""
    BYTES: tl.constexpr = DEPTH * BITS // 8
    place = (index * COLUMNS + tl.arange(0, COLUMNS)[:, None]) * BYTES + tl.arange(0, BYTES)[None, :]
    packed = tl.load(values + place).to(tl.int32)
    return tl.interleave(packed << 28, packed << 24) if BITS == 4 else packed << 24


@triton.jit
def _levels(codes: tl.tensor, zeros: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Integer codes less their zero points. Each is made the float 2 ** 23 + code, as a conversion is far slower."""
    raised = (codes >> (32 - BITS) & (2**BITS - 1) | 0x4B000000).to(tl.float32, bitcast=True)
    return raised - (zeros | 0x4B000000).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _minifloats(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The codes' values, with no use of an FP8 type.

    A code's exponent and mantissa move to where float32's meet, and a power of two makes up the difference of the
    exponents' biases. That is right for subnormals too.
    """
    EXPONENT: tl.constexpr = 4 if BITS == 8 else 2
    FIELDS: tl.constexpr = (2 ** (BITS - 1) - 1) * 2 ** (24 + EXPONENT - BITS)
    tiny = (codes >> (8 - EXPONENT) & (FIELDS - 2**31)).to(tl.float32, bitcast=True)  # the sign is kept too
    return tiny * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit
def _add_scaled(total: tl.tensor, x: tl.tensor, weights: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """total + x @ weights.T * scales, for float32 weights whose lower halves are zeros."""
    upper = (weights.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    product = add_product(tl.zeros(total.shape, tl.float32), x, tl.trans(upper))
    return tl.fma(product, tl.broadcast_to(scales[None, :], total.shape), total)
