"""One layer's paged keys and values, and the kernels that write them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import computed_once, narrow
from forerun_kernels.gpu.codes import from_e4m3, to_e4m3
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import ATTENTION, MOVE, STORE, Tile
from forerun_kernels.protocol import MAX_DETOUR, KernelsUnavailable, Rows

VECTOR = tl.constexpr(8)  # a head is a whole number of these, so that its loads are wide and aligned
DETOUR_STRIDE = tl.constexpr(1 + MAX_DETOUR)


class PagedCache(NamedTuple):
    """keys, values: [blocks, block_size, kv_heads, head_dim]. Every value that was stored is finite.

    FP8 is held as uint8, since Triton has no such type before sm_89.
    """

    keys: Tensor
    values: Tensor
    tile: Tile  # of the attention that reads it


def new_cache(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> PagedCache:
    head_dim, dtype = shape[-1], torch.uint8 if dtype == torch.float8_e4m3fn else dtype
    widths = [width for kind, width in ATTENTION if kind == dtype]
    if head_dim > max(widths) or head_dim % VECTOR.value:
        raise KernelsUnavailable(
            f"The Triton kernels need a head_dim that is a multiple of {VECTOR.value} and at most {max(widths)}, "
            f"and this model's is {head_dim}; use --kernels cpu."
        )
    keys, values = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
    return PagedCache(keys, values, ATTENTION[dtype, min(width for width in widths if width >= head_dim)])


def store(keys: Tensor, values: Tensor, cache: PagedCache, rows: Rows) -> None:
    rotate_and_store(keys, values, None, cache, rows)


def rotate_and_store(heads: Tensor, values: Tensor, cos_sin: Tensor | None, cache: PagedCache, rows: Rows) -> None:
    (count, width), (_, block_size, _, head_dim) = heads.shape, cache.keys.shape
    new = heads, heads.stride(0), values, values.stride(0), cos_sin, 0 if cos_sin is None else cos_sin.shape[1] // 2
    places = *with_detours(rows), rows.block_tables.stride(0), block_size
    sizes = width, values.shape[1], head_dim, STORE.columns
    launch(
        _store, (count, tiles_over(width // 2, STORE.columns)), STORE, *new, cache.keys, cache.values, *places, *sizes
    )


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


@triton.jit
def read(place: tl.tensor, inside: tl.tensor, MAY_BE_NAN: tl.constexpr) -> tl.tensor:
    """Keys or values, as the tensor cores take them."""
    stored = tl.load(place, inside, 0)
    if stored.dtype == tl.uint8:
        stored = computed_once(from_e4m3(stored, MAY_BE_NAN))
    return stored


@kernel()
def _store(
    heads: tl.tensor, head_stride: tl.int32, values: tl.tensor, value_stride: tl.int32,
    cos_sin: tl.tensor, half: tl.int32, cached_keys: tl.tensor, cached_values: tl.tensor,
    positions: tl.tensor, sequences: tl.tensor, tables: tl.tensor, detours: tl.tensor,
    table_stride: tl.int32, block_size: tl.int32, width: tl.int32, kv_width: tl.int32, head_dim: tl.int32,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A thread takes two columns of a head. They turn together if they are among its first `2 * half`."""
    row = tl.program_id(0).to(tl.int64)
    pair = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, head, within = pair < width // 2, pair // (head_dim // 2), pair % (head_dim // 2)
    turns, position = within < half, tl.load(positions + row)
    one = head * head_dim + within + tl.where(turns, 0, half)
    other = head * head_dim + within + tl.where(turns, half, head_dim // 2)
    heads += row * head_stride
    first, second = tl.load(heads + one, inside), tl.load(heads + other, inside)
    queries = width - kv_width
    if cos_sin is not None:
        angle = cos_sin + position.to(tl.int64) * 2 * half + within
        cos, sin = tl.load(angle, turns), tl.load(angle + half, turns)
        first, second = (
            tl.where(turns, first * cos - second * sin, first),
            tl.where(turns, second * cos + first * sin, second),
        )
        tl.store(heads + one, first, one < queries)
        tl.store(heads + other, second, one < queries)

    table = tables + tl.load(sequences + row).to(tl.int64) * table_stride
    length = tl.load(detours + row * DETOUR_STRIDE)
    place = tl.load(detours + row * DETOUR_STRIDE + length, length > 0, position)
    line, is_key = slots(table, place, block_size, True) * kv_width - queries, inside & (one >= queries)
    values += row * value_stride - queries
    _keep(first, values + one, cached_keys + line + one, cached_values + line + one, is_key)
    _keep(second, values + other, cached_keys + line + other, cached_values + line + other, is_key)


@triton.jit
def _keep(key: tl.tensor, source: tl.tensor, key_cell: tl.tensor, value_cell: tl.tensor, inside: tl.tensor) -> None:
    """Attention gives an earlier row of the same tile this value with a weight of zero, which would not stop a NaN.

    A score is masked outright, so the fault moves to the key and spoils exactly the rows that see it.
    """
    DTYPE: tl.constexpr = key_cell.dtype.element_ty
    value = tl.load(source, inside)
    if tl.uint8 != DTYPE:
        value = narrow(value, DTYPE).to(tl.float32)
    finite = tl.abs(value) < float("inf")
    key, value = tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)
    tl.store(key_cell, to_e4m3(key) if tl.uint8 == DTYPE else narrow(key, DTYPE), inside)
    tl.store(value_cell, to_e4m3(value) if tl.uint8 == DTYPE else narrow(value, DTYPE), inside)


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
