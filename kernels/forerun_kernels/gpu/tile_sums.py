"""The sums of one tile of a matrix product, for each format of `TiledMatrix`.

The weights are the tensor cores' left operand. So every tile has the same instruction's 64 or 16 lines however few its
rows, and codes, which become scaled bfloat16 in registers, are multiplied from there.
"""

import triton
import triton.language as tl

from forerun_kernels.gpu.arithmetic import add_product, multiply_halves, narrow
from forerun_kernels.gpu.codes import levels, minifloats, scale_and_zero
from forerun_kernels.gpu.matrix import TiledMatrix
from forerun_kernels.gpu.tiles import Tile


def constants(matrix: TiledMatrix, tile: Tile) -> tuple[int, ...]:
    """The last arguments of `add_parts`."""
    return (
        tile.rows,
        tile.columns,
        tile.depth,
        tile.stages,
        matrix.bits,
        matrix.row_scales is not None,
        matrix.group_size,
    )


@triton.jit
def add_parts(
    operand: tl.tensor, row: tl.tensor, present: tl.tensor, values: tl.tensor, scales: tl.tensor,
    steps: tl.tensor, part_steps: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[COLUMNS, ROWS]. The grid's second axis is the tile of outputs. Its third is the part, or 1 long for them all.

    row, present: [1, ROWS], the rows of `operand` to take.
    """
    STRIP: tl.constexpr = DEPTH * BITS // 16 if BITS else DEPTH
    tile, column, within = tl.program_id(1).to(tl.int64), tl.arange(0, COLUMNS), tl.arange(0, STRIP)
    start = tl.program_id(2) * part_steps
    end = tl.where(tl.num_programs(2) == 1, steps, tl.minimum(start + part_steps, steps))
    inputs = operand + row * steps * DEPTH + within[:, None]
    values += tile * steps * COLUMNS * STRIP + column[:, None] * STRIP + within[None, :]
    total, subtotal = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    part_end = start + part_steps
    # One loop, so that fetching runs on past a part's end. Given here, the stages fetch the scales ahead too.
    for step in tl.range(start, end, num_stages=STAGES):
        # On sm_90, a part that ends after its last product of codes makes each of them wait for the one before.
        if BITS != 0 and step == part_end:
            total, subtotal, part_end = total + subtotal, tl.zeros_like(total), part_end + part_steps
        stored = tl.load(values + step * COLUMNS * STRIP)
        for strip in tl.static_range(DEPTH // STRIP):
            weights = stored
            if BITS != 0:
                weights = _scaled(stored, scales, tile, step, steps, strip, COLUMNS, DEPTH, BITS, FLOATS, GROUP)
            subtotal = add_product(subtotal, weights, tl.load(inputs + (step * DEPTH + strip * STRIP), present, 0.0))
        if BITS == 0 and step + 1 == tl.minimum(part_end, end):
            total, subtotal, part_end = total + subtotal, tl.zeros_like(total), part_end + part_steps
    return total + subtotal if BITS != 0 else total


@triton.jit
def halves(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The earlier rows and the later. The addresses of a whole tile's results would not fit the registers."""
    return tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def group_of(tile: tl.tensor, at: tl.tensor, width: tl.tensor, group_size: tl.tensor) -> tl.tensor:
    """Which row of a matrix's scales holds input `at` of this tile of outputs."""
    return tile * ((width + group_size - 1) // group_size) + at // group_size


@triton.jit
def _scaled(
    words: tl.tensor, scales: tl.tensor, tile: tl.tensor, step: tl.tensor, steps: tl.tensor, INDEX: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One strip's weights. Strips that share a word of scales name it alike, so that it is loaded once."""
    SPAN: tl.constexpr = 2 * GROUP if FLOATS and BITS == 4 else GROUP
    AT: tl.constexpr = INDEX * DEPTH * BITS // 16
    FIRST: tl.constexpr = 0 if SPAN % DEPTH == 0 else AT // SPAN * SPAN if DEPTH % SPAN == 0 else AT
    group = group_of(tile, step * DEPTH + FIRST, steps * DEPTH, SPAN)
    word = tl.load(scales + group * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    if FLOATS:
        scale = word if BITS == 8 else (word >> AT // GROUP % 2 * 16 << 16).to(tl.float32, bitcast=True)
        unscaled = minifloats(words, INDEX, BITS)
    else:
        scale, zero = scale_and_zero(word)
        unscaled = levels(words, zero, INDEX, BITS)
    return multiply_halves(unscaled, narrow(scale, tl.bfloat16))
