// How the kernels use the tile registers: four hold sums, two hold inputs, and two a panel's two vectors of weights.
#pragma once

#include "../simd/panel.h"

namespace forerun {
namespace {

static_assert(sizeof(Floats) == kTileRowBytes && kPanelVectors == 2 && !kPlanar);

constexpr int kInputTile = 4, kWeightTile = 6;
// From one step of a panel to the next, and from one row of its sums to the next.
constexpr Index kPanelRowBytes = kPanelVectors * kTileRowBytes;

// Rows in tiles of one height, so that one configuration serves them all. The last tile may overlap the one before it.
struct RowTiles {
  Index rows, count, height;

  explicit RowTiles(Index rows) : rows(rows), count(ceil_div(rows, kTileHeight)), height(ceil_div(rows, count)) {}
  Index begin(Index tile) const { return min(tile * height, rows - height); }
};

// Each thread has a configuration of its own, which any library may have changed since the last task. Reading it is
// far cheaper than loading it.
void configure_tiles(Index height, Index input_bytes) {
  TileConfig wanted{}, present;
  wanted.palette = 1;
  FORERUN_UNROLL
  for (int tile = 0; tile < kTileCount; ++tile) {
    wanted.rows[tile] = tile < kWeightTile ? height : input_bytes / 4;
    wanted.row_bytes[tile] = tile >= kInputTile && tile < kWeightTile ? input_bytes : kTileRowBytes;
  }
  store_tile_config(present);
  if (memcmp(&wanted, &present, sizeof wanted) != 0) load_tile_config(wanted);
}

// Into the L2 cache only, since tiles need all of the L1.
FORERUN_INLINE void prefetch_far(const void* start, Index bytes) {
  _Pragma("GCC unroll 4")
  for (Index offset = 0; offset < bytes; offset += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(start) + offset), 0, 2);
}

// The sums of one tile of rows, for a panel's outputs. Each `Pair` is two registers.
template <int Pair>
struct SumTiles {
  static FORERUN_INLINE void zero() {
    zero_tile<2 * Pair>();
    zero_tile<2 * Pair + 1>();
  }

  static FORERUN_INLINE void load(const void* sums) {
    load_tile<2 * Pair>(sums, kPanelRowBytes);
    load_tile<2 * Pair + 1>(static_cast<const char*>(sums) + kTileRowBytes, kPanelRowBytes);
  }

  static FORERUN_INLINE void store(void* sums, Index stride = kPanelRowBytes) {
    store_tile<2 * Pair>(sums, stride);
    store_tile<2 * Pair + 1>(static_cast<char*>(sums) + kTileRowBytes, stride);
  }
};

// A strip of one row, rounded to bfloat16.
struct Bfloat16Inputs {
  uint32_t pairs[kStrip / 2];
};

// The bfloat16 products of one or two tiles of rows, `upper` and `lower`, with a panel's outputs.
template <int Tiles>
struct Block {
  static FORERUN_INLINE void zero() {
    SumTiles<0>::zero();
    if (Tiles == 2) SumTiles<1>::zero();
  }

  static FORERUN_INLINE void load(const void* upper, const void* lower) {
    SumTiles<0>::load(upper);
    if (Tiles == 2) SumTiles<1>::load(lower);
  }

  static FORERUN_INLINE void store(void* upper, void* lower, Index stride = kPanelRowBytes) {
    SumTiles<0>::store(upper, stride);
    if (Tiles == 2) SumTiles<1>::store(lower, stride);
  }

  // Tiles are not renamed, so a load waits for the products that read its register. Hence they take turns.
  static FORERUN_INLINE void add_strip(const Bfloat16Inputs* upper, const Bfloat16Inputs* lower, const void* left,
                                       const void* right, Index stride) {
    load_tile<kInputTile>(upper, sizeof *upper);
    load_tile<kWeightTile>(left, stride);
    dot_bfloat16_tiles<0, kInputTile, kWeightTile>();
    load_tile<kWeightTile + 1>(right, stride);
    dot_bfloat16_tiles<1, kInputTile, kWeightTile + 1>();
    if (Tiles == 1) return;
    load_tile<kInputTile + 1>(lower, sizeof *lower);
    dot_bfloat16_tiles<2, kInputTile + 1, kWeightTile>();
    dot_bfloat16_tiles<3, kInputTile + 1, kWeightTile + 1>();
  }
};

}  // namespace
}  // namespace forerun
