"""One layer's paged keys and values, and the kernels that write them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import narrow
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import ATTENTION, ELEMENTWISE, MOVE, Tile
from forerun_kernels.protocol import MAX_DETOUR, KernelsUnavailable, Rows

VECTOR = tl.constexpr(8)  # a head is a whole number of these, so that its loads are wide and aligned
DETOUR_STRIDE = tl.constexpr(1 + MAX_DETOUR)


class PagedCache(NamedTuple):
    """keys, values: [blocks, block_size, kv_heads, head_dim]. Every value that was stored is finite."""

    keys: Tensor
    values: Tensor
    tile: Tile  # of the attention that reads it


def new_cache(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> PagedCache:
    head_dim = shape[-1]
    widths = [width for kind, width in ATTENTION if kind == dtype]
    if head_dim > max(widths) or head_dim % VECTOR.value:
        raise KernelsUnavailable(
            f"The Triton kernels need a head_dim that is a multiple of {VECTOR.value} and at most {max(widths)}, "
            f"and this model's is {head_dim}; use --kernels cpu."
        )
    keys, values = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
    return PagedCache(keys, values, ATTENTION[dtype, min(width for width in widths if width >= head_dim)])


def store(keys: Tensor, values: Tensor, cache: PagedCache, rows: Rows) -> None:
    count, width = keys.shape
    new = keys, keys.stride(0), values, values.stride(0)
    places = *with_detours(rows), rows.block_tables.stride(0), cache.keys.shape[1]
    grid = count, tiles_over(width, ELEMENTWISE.columns)
    launch(_store, grid, ELEMENTWISE, *new, cache.keys, cache.values, *places, width, ELEMENTWISE.columns)


def move(cache: PagedCache, sources: Tensor, targets: Tensor) -> None:
    width = cache.keys[0, 0].numel()
    operands = cache.keys, cache.values, sources, targets, len(sources), width
    launch(_move, (tiles_over(width, MOVE.columns), 2), MOVE, *operands, MOVE.rows, MOVE.columns)


def with_detours(rows: Rows) -> Rows:
    """Chains and trees go through one binary, so that their bits agree."""
    if rows.detours is not None:
        return rows
    return rows._replace(detours=rows.positions.new_zeros(len(rows.positions), DETOUR_STRIDE.value))


@triton.jit
def slots(table: tl.tensor, places: tl.tensor, block_size: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Where a sequence's places lie, counted in tokens from the cache's start."""
    return tl.load(table + places // block_size, present, 0).to(tl.int64) * block_size + places % block_size


@kernel()
def _store(
    keys: tl.tensor, key_stride: tl.int32, values: tl.tensor, value_stride: tl.int32,
    cached_keys: tl.tensor, cached_values: tl.tensor,
    positions: tl.tensor, sequences: tl.tensor, tables: tl.tensor, detours: tl.tensor,
    table_stride: tl.int32, block_size: tl.int32, width: tl.int32, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = cached_keys.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    key = tl.load(keys + row * key_stride + column, inside)
    value = narrow(tl.load(values + row * value_stride + column, inside), DTYPE).to(tl.float32)
    # Attention gives an earlier row of the same tile this value with a weight of zero, which would not stop a NaN.
    # A score is masked outright, so the fault moves to the key and spoils exactly the rows that see it.
    finite = tl.abs(value) < float("inf")
    table = tables + tl.load(sequences + row).to(tl.int64) * table_stride
    length = tl.load(detours + row * DETOUR_STRIDE)
    place = tl.load(detours + row * DETOUR_STRIDE + length, length > 0, tl.load(positions + row))
    cell = slots(table, place, block_size, True) * width + column
    tl.store(cached_keys + cell, narrow(tl.where(finite, key, float("nan")), DTYPE), inside)
    tl.store(cached_values + cell, narrow(tl.where(finite, value, 0.0), DTYPE), inside)


@kernel()
def _move(
    keys: tl.tensor, values: tl.tensor, sources: tl.tensor, targets: tl.tensor, count: tl.int32, width: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    index, column = tl.arange(0, ROWS)[:, None], (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source = tl.load(sources + index, index < count, -1).to(tl.int64)
    target = tl.load(targets + index, index < count, -1).to(tl.int64)
    side, inside = keys if tl.program_id(1) == 0 else values, (source >= 0) & (column < width)
    moved = tl.load(side + source * width + column, inside)
    tl.debug_barrier()  # a target may be an earlier source
    tl.store(side + target * width + column, moved, inside)
