"""Every launch configuration. The batch chooses only how many rows a product's tile has, which reorders no sum."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch

from forerun_kernels.protocol import MAX_MOVES

Format = torch.dtype | int | Literal["e4m3", "e2m1"]
"""How a weight is stored: as a dtype, as integer codes of this many bits, or as minifloats."""


class Tile(NamedTuple):
    """What one program works on at a time."""

    columns: int
    rows: int = 1
    depth: int = 1  # terms of a matrix product's sum
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most; left to choose, the assembler may spill to stay below fewer


ELEMENTWISE = Tile(columns=1024)
NORM = Tile(columns=4096, warps=8)
HEAD_NORM = Tile(columns=128, warps=1)
SAMPLER = Tile(columns=1024, warps=8)
PEAK_SPAN = 128  # logits; the k-th largest of their maxima rules most of them out of the top k
THRESHOLD = Tile(columns=2048, warps=8)


def _by_rows(depth: int, stages: int) -> tuple[Tile, ...]:
    return (
        Tile(rows=16, columns=128, depth=depth, stages=stages, registers=168),
        Tile(rows=64, columns=128, depth=depth, stages=stages),
        Tile(rows=128, columns=128, depth=depth, warps=8, stages=3),
    )


# The first that holds the batch serves, or else the last. Columns are outputs.
PRODUCTS: Mapping[Format, tuple[Tile, ...]] = MappingProxyType(
    {
        torch.bfloat16: _by_rows(depth=64, stages=4),
        torch.float16: _by_rows(depth=64, stages=4),
        torch.float32: (Tile(rows=16, columns=64, depth=16, warps=8, stages=3),),
        8: _by_rows(depth=64, stages=4),
        4: _by_rows(depth=128, stages=4),
        "e4m3": _by_rows(depth=64, stages=4),
        "e2m1": _by_rows(depth=64, stages=4),
    }
)
SM_100_NIBBLE_ROWS = 64  # each strip of codes has sums of its own in tensor memory, which holds 512 rows of them
PRODUCT_PROGRAMS = 256  # a weight's sums are cut into parts until one row gives about this many programs
PART_INPUTS = 256  # the fewest in a part

ROUTER = Tile(columns=512, warps=1)  # columns are experts; a model with more takes the next power of two
SORT = Tile(columns=1024)
EXPERT_ROWS = 64  # the most in a tile, since few experts would fill a larger one
EXPERT_GATE = Tile(columns=256)
EXPERT_JOIN = Tile(rows=16, columns=128)  # rows are one row's experts
EXPERT_PROGRAMS = 512  # as `PRODUCT_PROGRAMS`, for all of one row's experts together
EXPERT_SPLIT = 512  # parts get programs of their own if there would be fewer than this otherwise

# By the cache's dtype and the widest head served. Rows are pairs of a query row and a head; columns are keys.
# Wider heads take fewer keys and rows, to fit the registers and the 99 KiB of shared memory of sm_89.
# Looking a block up takes stages, so only from five on is a tile fetched while another is multiplied.
_HALF_ATTENTION = (
    Tile(rows=64, columns=64, depth=64, stages=3),
    Tile(rows=64, columns=32, depth=128, stages=5),
    Tile(rows=32, columns=32, depth=256, stages=3),
    Tile(rows=16, columns=32, depth=512, warps=8, stages=3),
)
_FP8_ATTENTION = (
    Tile(rows=32, columns=64, depth=64, stages=3),
    Tile(rows=32, columns=32, depth=128, stages=4),
    Tile(rows=32, columns=32, depth=256, stages=3),
    Tile(rows=16, columns=16, depth=512, warps=8, stages=3),
)
ATTENTION: Mapping[tuple[torch.dtype, int], Tile] = MappingProxyType(
    {
        **{(dtype, tile.depth): tile for dtype in (torch.bfloat16, torch.float16) for tile in _HALF_ATTENTION},
        **{(torch.uint8, tile.depth): tile for tile in _FP8_ATTENTION},
        (torch.float32, 128): Tile(rows=16, columns=16, depth=128, warps=8),
        (torch.float32, 512): Tile(rows=16, columns=16, depth=512, warps=8),
    }
)
STORE = Tile(columns=256)  # pairs
MOVE = Tile(rows=MAX_MOVES, columns=32, warps=8)
ATTENTION_JOIN = Tile(rows=32, columns=128)  # rows are lanes
SEGMENT = 256  # keys; segment s of a context belongs to lane s % ATTENTION_JOIN.rows
ATTENTION_PROGRAMS = 4096  # lanes get programs of their own until there are about this many
ATTENTION_SUMS = 2**28  # floats; rows are taken in slabs where their lanes' sums would be more

# The first that is deep enough serves. Depth is a convolution's taps, or the key dimension of the delta rule.
CONVOLUTIONS = Tile(rows=8, columns=64, depth=4, warps=2), Tile(rows=8, columns=32, depth=8, warps=2)
DELTA_RULES = Tile(columns=16, depth=128, warps=1), Tile(columns=16, depth=256, warps=2)
