"""Every launch configuration. None is chosen by the batch, since another tile could sum in another order."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch

Format = torch.dtype | int
"""How a weight is stored: as a dtype, or as codes of this many bits."""


class Tile(NamedTuple):
    """What one program works on at a time."""

    columns: int
    rows: int = 1
    depth: int = 1  # terms of a matrix product's sum
    warps: int = 4
    stages: int = 1


ELEMENTWISE = Tile(columns=1024)
NORM = Tile(columns=4096, warps=8)
HEAD_NORM = Tile(columns=128, warps=1)
SAMPLER = Tile(columns=1024, warps=8)

# Columns are outputs. A quantized tile is 32 deep, so that it never spans two groups.
PRODUCTS: Mapping[Format, Tile] = MappingProxyType(
    {
        torch.bfloat16: Tile(rows=64, columns=128, depth=64, stages=3),
        torch.float16: Tile(rows=64, columns=128, depth=64, stages=3),
        torch.float32: Tile(rows=16, columns=64, depth=16, stages=3),
        8: Tile(rows=16, columns=128, depth=32, stages=4),
        4: Tile(rows=16, columns=128, depth=32, stages=4),
    }
)
PRODUCT_PROGRAMS = 256  # a weight's sums are cut into parts until one row gives about this many programs
PART_STEPS = 4  # the fewest steps of `depth` in a part

# By the cache's dtype and the widest head served. Rows are pairs of a query row and a head; columns are keys.
# Wider heads take fewer keys, to fit the 99 KiB of shared memory of sm_89, and then fewer rows, to fit the registers.
_HALF_ATTENTION = (
    Tile(rows=64, columns=64, depth=64, stages=3),
    Tile(rows=64, columns=64, depth=128, stages=3),
    Tile(rows=64, columns=32, depth=256, stages=2),
    Tile(rows=16, columns=32, depth=512, stages=2),
)
ATTENTION: Mapping[tuple[torch.dtype, int], Tile] = MappingProxyType(
    {
        **{(dtype, tile.depth): tile for dtype in (torch.bfloat16, torch.float16) for tile in _HALF_ATTENTION},
        (torch.float32, 128): Tile(rows=16, columns=16, depth=128, warps=8),
        (torch.float32, 512): Tile(rows=16, columns=16, depth=512, warps=8),
    }
)
ATTENTION_JOIN = Tile(rows=32, columns=128)  # rows are lanes
SEGMENT = 256  # keys; segment s of a context belongs to lane s % ATTENTION_JOIN.rows
ATTENTION_PROGRAMS = 4096  # lanes get programs of their own until there are about this many
