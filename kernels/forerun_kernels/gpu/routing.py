"""Which experts each row goes to, and the same choices sorted by expert into tiles of rows.

A *pair* is a row and one of its experts. Pair `row * top_k + rank` is the row's choice of that rank, the best first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.launching import kernel, launch
from forerun_kernels.gpu.tiles import ROUTER, SORT
from forerun_kernels.protocol import Routing


class Dispatch(NamedTuple):
    """weights: float32 [rows, top_k].
    chosen: int32 [rows * top_k], each pair's expert.
    pairs: int32 [rows * top_k], sorted by expert.
    tiles: int32 [tiles, 3]: an expert, and the start and end of a span of `pairs` that goes to it. Some are empty.
    """

    weights: Tensor
    chosen: Tensor
    pairs: Tensor
    tiles: Tensor
    tile_rows: int


def dispatch(logits: Tensor, routing: Routing, tile_rows: int) -> Dispatch:
    """The shapes of the result depend on no logit."""
    rows, experts = logits.shape
    count = rows * routing.top_k
    weights = logits.new_empty(rows, routing.top_k)
    chosen, pairs = (logits.new_empty(count, dtype=torch.int32) for _ in range(2))
    tiles = pairs.new_empty(min(count, count // tile_rows + experts), 3)
    rule = experts, routing.top_k, int(routing.renormalize), routing.scales, routing.scales is not None
    columns = max(ROUTER.columns, triton.next_power_of_2(experts))
    launch(_route, (rows,), ROUTER, logits, logits.stride(0), chosen, weights, *rule, columns)
    launch(_sort, (experts,), SORT, chosen, count, pairs, tiles, tile_rows, SORT.columns)
    return Dispatch(weights, chosen, pairs, tiles, tile_rows)


@kernel()
def _route(
    logits: tl.tensor, stride: tl.int32, chosen: tl.tensor, weights: tl.tensor,
    experts: tl.int32, top_k: tl.int32, renormalize: tl.int32, scales: tl.tensor,
    SCALED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    exists = expert < experts
    scores = tl.load(logits + row * stride + expert, exists, float("-inf"))
    comparable = tl.where(scores == scores, scores, float("-inf"))
    ranks = tl.full((COLUMNS,), -1, tl.int32)
    for rank in range(top_k):
        free = exists & (ranks < 0)
        best = tl.max(tl.where(free, comparable, float("-inf")), 0)
        ranks = tl.where(expert == tl.min(tl.where(free & (comparable == best), expert, COLUMNS), 0), rank, ranks)

    taken = ranks >= 0
    shares = tl.exp(scores - tl.max(comparable, 0))
    if renormalize != 0:
        shares = tl.where(taken, shares, 0.0)
    shares /= tl.sum(shares, 0)
    if SCALED:
        shares *= tl.load(scales + expert, taken)
    tl.store(chosen + row * top_k + ranks, expert, taken)
    tl.store(weights + row * top_k + ranks, shares, taken)


@kernel()
def _sort(
    chosen: tl.tensor, count: tl.int32, pairs: tl.tensor, tiles: tl.tensor, tile_rows: tl.int32, COLUMNS: tl.constexpr
) -> None:
    """A counting sort in which each expert finds its own span, so that no program waits for another."""
    expert, at = tl.program_id(0), tl.arange(0, COLUMNS)
    below, own = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.int32)
    for first in range(0, count, COLUMNS):
        choices = tl.load(chosen + first + at, first + at < count, expert + 1)
        below += (choices < expert).to(tl.int32)
        own += (choices == expert).to(tl.int32)
    start = tl.sum(below, 0)
    end = start + tl.sum(own, 0)

    if start < end:
        filled = start
        for first in range(0, count, COLUMNS):
            mine = (tl.load(chosen + first + at, first + at < count, -1) == expert).to(tl.int32)
            tl.store(pairs + filled + tl.cumsum(mine, 0) - 1, first + at, mine != 0)
            filled += tl.sum(mine, 0)

    first_tile, end_tile = _tiles_before(expert, start, tile_rows), _tiles_before(expert + 1, end, tile_rows)
    for first in range(first_tile, end_tile, COLUMNS):
        tile = first + at
        span = start + (tile - first_tile) * tile_rows
        tl.store(tiles + 3 * tile, expert, tile < end_tile)
        tl.store(tiles + 3 * tile + 1, tl.minimum(span, end), tile < end_tile)
        tl.store(tiles + 3 * tile + 2, tl.minimum(span + tile_rows, end), tile < end_tile)


@triton.jit
def _tiles_before(expert: tl.tensor, pairs_before: tl.tensor, tile_rows: tl.tensor) -> tl.tensor:
    """From one expert to the next, both bounds grow by at least the tiles that it needs, and so does the lesser."""
    return tl.minimum(pairs_before, pairs_before // tile_rows + expert)
