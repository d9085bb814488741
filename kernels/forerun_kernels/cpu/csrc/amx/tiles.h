// AMX's instructions. twin_tiles.h has the same functions in plain C++.
//
// GCC 12's intrinsics declare 8 of the configuration's 64 bytes as read, and nothing of a tile's, so it drops or delays
// the stores that fill them. Nor do they take a tile's number from a template.
#pragma once

#include "../simd/vector.h"
#include "tile_config.h"

namespace forerun {
namespace {

// All zeros in a thread that has none.
FORERUN_INLINE void store_tile_config(TileConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }
FORERUN_INLINE void load_tile_config(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }

template <int Tile>
FORERUN_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
FORERUN_INLINE void load_tile(const void* source, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
FORERUN_INLINE void store_tile(void* target, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(target), "r"(stride), "i"(Tile) : "memory");
}

// Sums += Left @ Right. A word of Right holds two consecutive inputs of one output.
template <int Sums, int Left, int Right>
FORERUN_INLINE void dot_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

// The same for signed bytes in Left and unsigned ones in Right, four to a word.
template <int Sums, int Left, int Right>
FORERUN_INLINE void dot_byte_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace
}  // namespace forerun
