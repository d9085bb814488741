"""One paged attention for prompt, decode and verify rows.

A context is cut into segments at fixed positions, and the segments are dealt in turn to a fixed number of lanes.
Each lane keeps a running softmax over its keys, and a second kernel joins the lanes. The grid only shares this
work out, so it depends on no context's length, and one CUDA graph serves them all.

Neighbouring rows of a sequence share a tile, and the first of them does the tile's work. A tree's node shares all but
the one or two lanes that hold its detour. A program of its own runs those, with the detour's keys at their positions.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from forerun_kernels.gpu.arithmetic import add_product, narrow
from forerun_kernels.gpu.cache import DETOUR_STRIDE, PagedCache, read, slots, with_detours
from forerun_kernels.gpu.launching import kernel, launch, tiles_over
from forerun_kernels.gpu.tiles import ATTENTION_JOIN, ATTENTION_PROGRAMS, ATTENTION_SUMS, SEGMENT
from forerun_kernels.protocol import MAX_DETOUR, Rows

_LANES = tl.constexpr(ATTENTION_JOIN.rows)
_SEGMENT = tl.constexpr(SEGMENT)
_ROUND = tl.constexpr(ATTENTION_JOIN.rows * SEGMENT)
_DETOUR = tl.constexpr(MAX_DETOUR)
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are exponents of 2, which is what the hardware has
_LOWEST = tl.constexpr(-3e38)  # finite, so that a lane with nothing to see yet computes no inf - inf


def attend(
    queries: Tensor,
    cache: PagedCache,
    rows: Rows,
    out: Tensor,
    window: int = 0,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    _, block_size, kv_heads, head_dim = cache.keys.shape
    count, heads, tile = len(queries), queries.shape[1] // head_dim, cache.tile
    group = heads // kv_heads
    tile_heads = next(size for size in range(min(group, tile.rows), 0, -1) if group % size == 0)
    longest = rows.block_tables.shape[1] * block_size
    lanes = min(_LANES.value, tiles_over(longest, SEGMENT))
    if count > (slab := max(1, ATTENTION_SUMS // (heads * lanes * head_dim))):
        for span in (slice(first, first + slab) for first in range(0, count, slab)):
            detours = None if rows.detours is None else rows.detours[span]
            some = Rows(rows.positions[span], rows.sequences[span], rows.block_tables, detours)
            attend(queries[span], cache, some, out[span], window, scale, sinks)
        return
    partial = queries.new_empty(count, heads, lanes, head_dim), queries.new_empty(count, heads, lanes, 2)

    sharing = max(1, min(lanes, ATTENTION_PROGRAMS * tile_heads // (count * heads)))
    grid = count, heads // tile_heads, sharing + 1  # the last for detours
    factor = _LOG2_E.value * (head_dim**-0.5 if scale is None else scale)
    operands = queries, queries.stride(0), factor, cache.keys, cache.values
    detour_slots = rows.positions.new_empty(count, MAX_DETOUR)
    places = *with_detours(rows), detour_slots, rows.block_tables.stride(0), min(window or longest, longest)
    sizes = lanes, group, tile_heads, block_size, kv_heads, head_dim
    launch(_attend, grid, tile, *operands, *places, *partial, *sizes, tile.rows, tile.columns, tile.depth)
    grid = count, heads, tiles_over(head_dim, ATTENTION_JOIN.columns)
    ending = rows.positions, out, out.stride(0), lanes, head_dim, sinks is not None, ATTENTION_JOIN.columns
    launch(_join_lanes, grid, ATTENTION_JOIN, *partial, sinks, *ending)


@kernel("keys", "values", "sums")
def _attend(
    queries: tl.tensor, stride: tl.int32, scale: tl.float32, keys: tl.tensor, values: tl.tensor,
    positions: tl.tensor, sequences: tl.tensor, tables: tl.tensor, detours: tl.tensor, detour_slots: tl.tensor,
    table_stride: tl.int32, window: tl.int32, sums: tl.tensor, weights: tl.tensor,
    lanes: tl.int32, GROUP: tl.constexpr, TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """sums: [rows, heads, lanes, head_dim]. weights: [rows, heads, lanes, 2], the top score and the total weight."""
    first, first_head = tl.program_id(0), tl.program_id(1) * TILE_HEADS
    sequence, first_position = tl.load(sequences + first), tl.load(positions + first)
    detour, own_slots = detours + first * DETOUR_STRIDE, detour_slots + first * _DETOUR
    own_length, sharing, tile_rows = tl.load(detour), tl.num_programs(2) - 1, ROWS // TILE_HEADS
    alone, place = tl.program_id(2) == sharing, first % tile_rows
    leads = (place == 0) | (tl.load(sequences + first - 1, first > 0, -1) != sequence)
    if (alone & (own_length > 0)) | ((tl.program_id(2) < sharing) & leads):
        table, offset = tables + sequence.to(tl.int64) * table_stride, first_head // GROUP * HEAD_DIM
        turn = tl.load(detour + own_length, own_length > 0, first_position) + tile_rows  # past every row's place
        start, stop, step = tl.program_id(2), tl.minimum(lanes, (turn + _SEGMENT - 1) // _SEGMENT), sharing
        if alone:
            turn = first_position + 1 - own_length
            start, stop, step = turn // _SEGMENT, first_position // _SEGMENT + 1, 1
            # Looked up now, so that the loop over keys has no load that waits for two others.
            node = tl.arange(0, _DETOUR)
            found = slots(table, tl.load(detour + 1 + node, node < own_length, 0), BLOCK, node < own_length)
            tl.store(own_slots + node, found.to(tl.int32))
            tl.debug_barrier()

        ahead = tl.arange(0, ROWS) // TILE_HEADS - place
        row, head = first + ahead, first_head + tl.arange(0, ROWS) % TILE_HEADS
        present = (ahead >= 0) & (ahead < tl.where(alone, 1, tile_rows - place)) & (row < tl.num_programs(0))
        position, length = tl.load(positions + row, present, 0), tl.load(detours + row * DETOUR_STRIDE, present, 0)
        present &= tl.load(sequences + row, present, -1) == sequence
        begin = tl.maximum(tl.min(tl.where(present, position, first_position), 0) + 1 - window, 0)
        # Each row's lanes, as bits. A row alone takes the lanes that the shared tile leaves out.
        detoured = tl.where(length > 0, _lane_bit(position + 1 - length) | _lane_bit(position), 0)
        own_lanes = tl.where(present, detoured ^ tl.where(alone, 0, -1), 0)

        at = tl.arange(0, DEPTH)[None, :]
        inside = present[:, None] & (at < HEAD_DIM)
        query = tl.load(queries + (row.to(tl.int64) * stride + head * HEAD_DIM)[:, None] + at, inside, 0.0)
        query = narrow(query, tl.bfloat16 if keys.dtype.element_ty == tl.uint8 else keys.dtype.element_ty)
        # Left to hoist what each lane computes alike, the compiler runs out of registers.
        for segment in tl.range(start, stop, step, disable_licm=True):
            lane = segment % lanes
            last = tl.where((own_lanes >> lane & 1) == 1, position, -1)
            served_bits = tl.sum((last >= 0).to(tl.int64) << tl.arange(0, ROWS).to(tl.int64), 0)  # in two registers
            total, top, weight = _run_lane(
                query, last, scale, keys + offset, values + offset, table, own_slots, turn, lane, window, begin,
                BLOCK, KV_HEADS, HEAD_DIM, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
            index = (row * KV_HEADS * GROUP + head) * lanes + lane
            served = (served_bits >> tl.arange(0, ROWS).to(tl.int64) & 1) != 0
            tl.store(sums + index[:, None] * HEAD_DIM + at, total, served[:, None] & (at < HEAD_DIM))
            tl.store(weights + 2 * index, top, served)
            tl.store(weights + 2 * index + 1, weight, served)


@triton.jit
def _run_lane(
    query: tl.tensor, position: tl.tensor, scale: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, detour_slots: tl.tensor, turn: tl.tensor, lane: tl.tensor, window: tl.tensor, begin: tl.tensor,
    BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A running softmax over the lane's keys from `begin` on. Those from `turn` on are in `detour_slots`.

    Keys that a row cannot see leave its bits as they are, and a key's place in its tile does not depend on `begin`.
    A row whose position is negative gets a result that means nothing.
    """
    at, end = tl.arange(0, DEPTH)[None, :], tl.max(position, 0) + 1
    seen_by_all = tl.min(tl.where(position < 0, end, position), 0) + 1
    total = tl.zeros((ROWS, DEPTH), tl.float32)
    top = tl.full((ROWS,), _LOWEST, tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    for done in range(_keys_before(begin, lane) // COLUMNS * COLUMNS, _keys_before(end, lane), COLUMNS):
        first = done + done // _SEGMENT * (_ROUND - _SEGMENT) + lane * _SEGMENT
        key_position = first + tl.arange(0, COLUMNS)
        stored = (key_position - begin).to(tl.uint32) < (end - begin).to(tl.uint32)  # spares registers
        # One load finds either a block or a slot.
        turned, unsigned = key_position >= turn, key_position.to(tl.uint32)
        entry = tl.load(tl.where(turned, detour_slots + (key_position - turn), table + unsigned // BLOCK), stored, 0)
        slot = tl.where(turned, entry, entry * BLOCK + (unsigned % BLOCK).to(tl.int32))
        place, inside = slot.to(tl.int64)[:, None] * (KV_HEADS * HEAD_DIM) + at, stored[:, None] & (at < HEAD_DIM)
        key, value = read(keys + place, inside, True), read(values + place, inside, False)
        scores = add_product(tl.zeros((ROWS, COLUMNS), tl.float32), query, tl.trans(key))
        if (first + COLUMNS > seen_by_all) | (first < end - window):
            age = (position - first)[:, None] - tl.arange(0, COLUMNS)[None, :]
            scores = tl.where(age.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        fade, shares = tl.exp2(top - new_top), tl.exp2(scores * scale - new_top[:, None])
        total = add_product(total * fade[:, None], narrow(shares, query.dtype), value)
        weight = weight * fade + tl.sum(shares, 1)
        top = new_top
    return total, top, weight


@triton.jit
def _lane_bit(position: tl.tensor) -> tl.tensor:
    tl.static_assert(_LANES <= 32)
    tl.static_assert(_DETOUR <= _SEGMENT)  # so that a detour's two ends name all its lanes
    return tl.full(position.shape, 1, tl.int32) << position // _SEGMENT % _LANES


@triton.jit
def _keys_before(position: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return position // _ROUND * _SEGMENT + tl.minimum(tl.maximum(position % _ROUND - lane * _SEGMENT, 0), _SEGMENT)


@kernel()
def _join_lanes(
    sums: tl.tensor, weights: tl.tensor, sinks: tl.tensor, positions: tl.tensor, out: tl.tensor, stride: tl.int32,
    lanes: tl.int32, head_dim: tl.int32, SINKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane, at = tl.arange(0, _LANES), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    used = lane * _SEGMENT <= tl.load(positions + row)
    index = (row * tl.num_programs(1) + head) * lanes + lane
    tops = tl.load(weights + 2 * index, used, float("-inf"))
    top = tl.max(tops, 0)
    if SINKS:
        sink = tl.load(sinks + head) * _LOG2_E
        top = tl.maximum(top, sink)
    fade = tl.exp2(tops - top)
    weight = tl.sum(tl.load(weights + 2 * index + 1, used, 0.0) * fade, 0)
    if SINKS:
        weight += tl.exp2(sink - top)
    parts = tl.load(sums + index[:, None] * head_dim + at[None, :], used[:, None] & (at < head_dim)[None, :], 0.0)
    result = narrow(tl.sum(parts * fade[:, None], 0) / weight, out.dtype.element_ty)
    tl.store(out + row * stride + head * head_dim + at, result, at < head_dim)
