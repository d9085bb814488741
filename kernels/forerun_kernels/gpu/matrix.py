"""Weight matrices on the device, tile by tile in the order in which a product reads them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun_kernels.gpu.launching import has_tensor_memory, tiles_over
from forerun_kernels.gpu.tiles import PART_INPUTS, PRODUCT_PROGRAMS, PRODUCTS, SM_100_NIBBLE_ROWS, Format, Tile
from forerun_kernels.protocol import Columns, Minifloats, Quantized
from forerun_kernels.reference.rounding import joined, quantize

_SLAB = 4096  # outputs rounded at a time, a multiple of every tile's; bounds the float32 copies


@dataclass(frozen=True)
class TiledMatrix:
    """Padded with zeros to whole tiles.

    values: [tiles of outputs, steps, columns, depth]. Codes are int16 [tiles of outputs, steps, columns, strip]: a
        step's inputs are cut into as many strips as a word holds codes, and a word has one of each, from its low end.
    scales: [tiles of outputs, words, columns], if there are codes. A word has 4 bytes, the least that an asynchronous
        copy moves. From its low end it holds a group's float16 scale and its zero point, or for E4M3 a group's
        float32 scale, or for E2M1 two groups' bfloat16 scales.
    row_scales: [tiles of outputs, columns], of minifloats.
    bias: float32 [outputs].
    order: as in `Quantized`.
    """

    outputs: int
    inputs: int
    format: Format
    values: Tensor
    bias: Tensor
    scales: Tensor | None = None
    group_size: int = 0
    order: Tensor | None = None
    row_scales: Tensor | None = None

    @property
    def arrays(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """What a product's sums read."""
        return self.values, self.scales, self.row_scales

    @property
    def nbytes(self) -> int:
        parts = *self.arrays, self.bias, self.order
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def tile(self) -> Tile:
        """The smallest. All have the same columns and depth."""
        return PRODUCTS[self.format][0]

    def tile_for(self, rows: int) -> Tile:
        tiles = PRODUCTS[self.format]
        if rows > SM_100_NIBBLE_ROWS and self.bits == 4 and has_tensor_memory():
            rows = SM_100_NIBBLE_ROWS
        return next((tile for tile in tiles if tile.rows >= rows), tiles[-1])

    @property
    def bits(self) -> int:
        """Of a code, or 0 if there are none."""
        if self.row_scales is not None:
            return 8 if self.format == "e4m3" else 4
        return self.format if isinstance(self.format, int) else 0

    @property
    def part_steps(self) -> int:
        """Where every sum is cut, so that a single row can fill the device. The weight's shape alone decides."""
        return self.steps_for(PRODUCT_PROGRAMS)

    def steps_for(self, programs: int) -> int:
        """The length of the parts that give one row about this many programs."""
        tiles, steps = self.values.shape[:2]
        return max(PART_INPUTS // self.tile.depth, tiles_over(steps, max(1, programs // tiles)))


def pack(weight: Tensor | Quantized | Minifloats, bias: Tensor | None, device: torch.device) -> TiledMatrix:
    outputs, columns = weight.shape if isinstance(weight, Tensor) else weight.codes.shape
    inputs = weight.inputs if isinstance(weight, Quantized) else columns
    bias = torch.zeros(outputs) if bias is None else bias
    bias = bias.to(device, torch.float32, copy=True)
    if isinstance(weight, Minifloats):
        return _pack_minifloats(weight, bias, device)
    if isinstance(weight, Tensor):
        tile = PRODUCTS[weight.dtype][0]
        return TiledMatrix(outputs, inputs, weight.dtype, _tiled(weight.to(device), tile.columns, tile.depth), bias)
    tile = PRODUCTS[weight.bits][0]
    codes = _packed(_tiled(weight.codes.to(device), tile.columns, tile.depth), weight.bits)
    halves = torch.stack([weight.scales.to(device).half().view(torch.int16), weight.zeros.to(device).short()], dim=2)
    halves = _to_whole_steps(halves.flatten(1), 2, columns, weight.group_size, tile)
    scales = _tiled(halves, tile.columns, 2).view(torch.int32)[..., 0]
    order = None if weight.order is None else weight.order.to(device, copy=True).contiguous()
    return TiledMatrix(outputs, inputs, weight.bits, codes, bias, scales, weight.group_size, order)


def rounded(matrix: TiledMatrix, bits: int, group_size: int, columns: Columns | None = None) -> TiledMatrix:
    if matrix.bits and (matrix.format != 8 or matrix.order is not None):
        raise ValueError("the matrix is quantized already")
    slabs = [quantize(slab, bits, group_size, columns) for slab in _slabs(matrix)]
    return pack(joined(slabs, 0, slabs[0].order), matrix.bias, matrix.values.device)


def _pack_minifloats(weight: Minifloats, bias: Tensor, device: torch.device) -> TiledMatrix:
    outputs, inputs = weight.codes.shape
    form: Format = "e4m3" if weight.bits == 8 else "e2m1"
    tile = PRODUCTS[form][0]
    codes = _packed(_tiled(weight.codes.to(device), tile.columns, tile.depth), weight.bits)
    scales = _to_whole_steps(weight.scales.to(device), 1, inputs, weight.group_size, tile)
    if weight.bits == 4:
        scales = _tiled(scales.bfloat16(), tile.columns, 2).view(torch.int32)[..., 0]
    else:
        scales = _tiled(scales.float(), tile.columns, 1)[..., 0]
    row_scales = _tiled(weight.row_scales.to(device).float()[:, None], tile.columns, 1)[:, 0, :, 0]
    return TiledMatrix(outputs, inputs, form, codes, bias, scales, group_size=weight.group_size, row_scales=row_scales)


def _to_whole_steps(scales: Tensor, each: int, inputs: int, group_size: int, tile: Tile) -> Tensor:
    """Zeros for the groups that lie wholly in the padding. A group has `each` columns."""
    groups = tiles_over(inputs + -inputs % tile.depth, group_size)
    return pad(scales, (0, each * groups - scales.shape[1]))


def _packed(codes: Tensor, bits: int) -> Tensor:
    first, *strips = codes.chunk(16 // bits, dim=-1)
    words = first.short()
    for index, strip in enumerate(strips, 1):
        words |= strip.short() << bits * index
    return words


def _tiled(weight: Tensor, columns: int, depth: int) -> Tensor:
    """[outputs, inputs] as a new tensor [tiles, steps, columns, depth]."""
    outputs, inputs = weight.shape
    if outputs % columns or inputs % depth:
        weight = pad(weight, (0, -inputs % depth, 0, -outputs % columns))
    tiles = weight.unflatten(1, (-1, depth)).unflatten(0, (-1, columns)).transpose(1, 2)
    return tiles.clone(memory_format=torch.contiguous_format)


def _slabs(matrix: TiledMatrix) -> Iterator[Tensor]:
    """The rows of a matrix of floats or of 8-bit codes, as float32 [up to _SLAB, inputs] at a time."""
    step = _SLAB // matrix.tile.columns
    for first in range(0, len(matrix.values), step):
        slab = matrix.values[first : first + step]
        if matrix.bits:
            slab = torch.cat([slab & 255, slab >> 8 & 255], dim=-1)
        slab = slab.transpose(1, 2).flatten(2).flatten(0, 1)[:, : matrix.inputs].float()
        if matrix.scales is not None:
            words = matrix.scales[first : first + step].transpose(1, 2).flatten(0, 1)
            words = words[:, torch.arange(matrix.inputs, device=words.device) // matrix.group_size]
            slab = (slab - (words >> 16)) * words.short().view(torch.float16)
        yield slab[: matrix.outputs - first * matrix.tile.columns]
