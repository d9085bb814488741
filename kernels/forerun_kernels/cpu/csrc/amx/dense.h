// Products with bfloat16 weights. A strip of a panel is two tiles as it lies, and each is one instruction for up to 16
// rows. That instruction rounds in its own way, so a single row takes it too.
#pragma once

#include "../simd/linear.h"
#include "blocks.h"

namespace forerun {
namespace {

struct TiledBfloat16 : Dense<Bfloat16> {
  using Input = Bfloat16Inputs;

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) {
    save(&input, narrow_pairs(x[0], x[1]));
  }
};

void multiply_panel(const Panel<TiledBfloat16>& panel, const Bfloat16Inputs* inputs, Index rows,
                    Floats (*sums)[kPanelVectors], Crossing crossing = {}) {
  constexpr Index kBytes = TiledBfloat16::kStripBytes;
  const char* const data = panel.data;
  const RowTiles tiles(rows);
  configure_tiles(tiles.height, sizeof *inputs);
  // As on vectors, several blocks of rows share a stretch from the L1 cache, and each fetches its share of the next.
  const Index blocks = ceil_div(tiles.count, 2), share = ceil_div(kBytes / kLineBytes, blocks) * kLineBytes;
  const Index length = blocks > 1 ? kStretchBytes / kBytes : panel.strips;
  // Tiles that overlap would add twice to the same rows of `sums`.
  Sums<kTileHeight> partial[round_up(kBandRows, 2 * kTileHeight) / kTileHeight];
  for (Index first = 0; first < panel.strips; first += length) {
    const Index end = min(first + length, panel.strips);
    Index ahead = first * kBytes + kPrefetchBytes + (blocks > 1 ? kStretchBytes : 0);
    for (Index tile = 0; tile < tiles.count; tile += 2) {
      const Index upper = tiles.begin(tile), lower = tiles.begin(tile + 1);
      with_constant<2>(tiles.count - tile, [&]<int Tiles> {
        first == 0 ? Block<Tiles>::zero() : Block<Tiles>::load(partial[tile], partial[tile + 1]);
        for (Index strip = first; strip < end; ++strip, ahead += share) {
          const char* weights = data + strip * kBytes;
          const Bfloat16Inputs* x = inputs + strip * rows;
          Block<Tiles>::add_strip(x + upper, x + lower, weights, weights + kTileRowBytes, kPanelRowBytes);
          prefetch_far(crossing.at(data, ahead), share);
        }
        if (end == panel.strips) return Block<Tiles>::store(sums + upper, sums + lower);
        Block<Tiles>::store(partial[tile], partial[tile + 1]);
      });
    }
  }
}

}  // namespace
}  // namespace forerun
