"""Weight matrices on the device, tile by tile in the order in which a product reads them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun_kernels.gpu.launching import tiles_over
from forerun_kernels.gpu.tiles import PART_STEPS, PRODUCT_PROGRAMS, PRODUCTS, Format, Tile
from forerun_kernels.protocol import Quantized
from forerun_kernels.reference.matrix import quantize

_SLAB = 4096  # outputs rounded at a time, a multiple of every tile's; bounds the float32 copies


@dataclass(frozen=True)
class TiledMatrix:
    """Padded with zeros to whole tiles.

    values: [tiles of outputs, steps, columns, depth]. A byte holds two 4-bit codes, the earlier in its low half.
    scales, zeros: [tiles of outputs, groups, columns], if quantized.
    bias: float32 [outputs].
    order: as in `Quantized`.
    """

    outputs: int
    inputs: int
    format: Format
    values: Tensor
    bias: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group_size: int = 0
    order: Tensor | None = None

    @property
    def nbytes(self) -> int:
        parts = self.values, self.bias, self.scales, self.zeros, self.order
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def tile(self) -> Tile:
        return PRODUCTS[self.format]

    @property
    def bits(self) -> int:
        """Of a code, or 0 if there are none."""
        return self.format if isinstance(self.format, int) else 0

    @property
    def part_steps(self) -> int:
        """Where every sum is cut, so that a single row can fill the device. The weight's shape alone decides."""
        tiles, steps = self.values.shape[:2]
        return max(PART_STEPS, tiles_over(steps, max(1, PRODUCT_PROGRAMS // tiles)))


def pack(weight: Tensor | Quantized, bias: Tensor | None, device: torch.device) -> TiledMatrix:
    outputs, inputs = (len(weight.codes), weight.inputs) if isinstance(weight, Quantized) else weight.shape
    bias = torch.zeros(outputs) if bias is None else bias
    bias = bias.to(device, torch.float32, copy=True)
    if not isinstance(weight, Quantized):
        tile = PRODUCTS[weight.dtype]
        return TiledMatrix(outputs, inputs, weight.dtype, _tiled(weight.to(device), tile.columns, tile.depth), bias)
    tile = PRODUCTS[weight.bits]
    codes = _tiled(weight.codes.to(device), tile.columns, tile.depth)
    if weight.bits == 4:
        codes = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
    scales, zeros = (_tiled(part.to(device), tile.columns, 1)[..., 0] for part in (weight.scales, weight.zeros))
    order = None if weight.order is None else weight.order.to(device, copy=True).contiguous()
    return TiledMatrix(outputs, inputs, weight.bits, codes, bias, scales, zeros, weight.group_size, order)


def rounded(matrix: TiledMatrix, bits: int, group_size: int) -> TiledMatrix:
    slabs = [quantize(slab.float(), bits, group_size) for slab in _slabs(matrix)]
    codes, scales, zeros = (torch.cat([getattr(slab, name) for slab in slabs]) for name in ("codes", "scales", "zeros"))
    return pack(Quantized(codes, scales, zeros, bits, group_size), matrix.bias, matrix.values.device)


def _tiled(weight: Tensor, columns: int, depth: int) -> Tensor:
    """[outputs, inputs] as a new tensor [tiles, steps, columns, depth]."""
    outputs, inputs = weight.shape
    if outputs % columns or inputs % depth:
        weight = pad(weight, (0, -inputs % depth, 0, -outputs % columns))
    tiles = weight.unflatten(1, (-1, depth)).unflatten(0, (-1, columns)).transpose(1, 2)
    return tiles.clone(memory_format=torch.contiguous_format)


def _slabs(matrix: TiledMatrix) -> Iterator[Tensor]:
    """An unquantized matrix's rows, [up to _SLAB, inputs] at a time."""
    for index, tiles in enumerate(matrix.values.split(_SLAB // matrix.tile.columns)):
        yield tiles.transpose(1, 2).flatten(2).flatten(0, 1)[: matrix.outputs - index * _SLAB, : matrix.inputs]
