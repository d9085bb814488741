// The functions of tiles.h in plain C++, with the arithmetic that Intel's Software Developer's Manual gives for each
// instruction. Where the processor would fault, these trap.
#pragma once

#include <string.h>

#include "tile_config.h"

namespace forerun {
namespace {

class TwinTiles {
 public:
  const TileConfig& config() const { return config_; }

  void configure(const TileConfig& config) {
    require(config.palette == 1 && config.start_row == 0);
    for (uint8_t byte : config.reserved) require(byte == 0);
    for (int tile = 0; tile < 16; ++tile) {
      int rows = config.rows[tile], bytes = config.row_bytes[tile];
      require(rows <= (tile < kTileCount ? kTileHeight : 0) && bytes <= kTileRowBytes && (rows == 0) == (bytes == 0));
    }
    config_ = config;
    memset(words_, 0, sizeof words_);
  }

  void zero(int tile) {
    require(rows(tile) > 0);
    memset(words_[tile], 0, sizeof words_[tile]);
  }

  void load(int tile, const void* source, Index stride) {
    zero(tile);
    for (int row = 0; row < rows(tile); ++row)
      memcpy(words_[tile][row], static_cast<const char*>(source) + row * stride, 4 * width(tile));
  }

  void store(int tile, void* target, Index stride) const {
    require(rows(tile) > 0);
    for (int row = 0; row < rows(tile); ++row)
      memcpy(static_cast<char*>(target) + row * stride, words_[tile][row], 4 * width(tile));
  }

  // The even inputs and the odd ones each make a chain of fused products that starts from zero. The two chains are
  // added, and then their sum is added to the tile. Every step takes denormals for zeros, and makes none.
  __attribute__((noinline)) void dot_bfloat16(int sums, int left, int right) {
    check_shapes(sums, left, right);
    float weights[kTileHeight][2][kWidth];
    for (int k = 0; k < rows(right); ++k) {
      for (int part = 0; part < 2; ++part) {
        for (int n = 0; n < kWidth; ++n) weights[k][part][n] = half_of(words_[right][k][n], part);
      }
    }
    for (int m = 0; m < rows(sums); ++m) {
      float even[kWidth] = {}, odd[kWidth] = {};
      for (int k = 0; k < rows(right); ++k) {
        float first = half_of(words_[left][m][k], 0), second = half_of(words_[left][m][k], 1);
        for (int n = 0; n < kWidth; ++n) {
          even[n] = flushed(__builtin_fmaf(first, weights[k][0][n], even[n]));
          odd[n] = flushed(__builtin_fmaf(second, weights[k][1][n], odd[n]));
        }
      }
      for (int n = 0; n < kWidth; ++n) {
        uint32_t& sum = words_[sums][m][n];
        sum = __builtin_bit_cast(uint32_t, flushed(flushed(as_float(sum)) + flushed(even[n] + odd[n])));
      }
    }
  }

  __attribute__((noinline)) void dot_bytes(int sums, int left, int right) {
    check_shapes(sums, left, right);
    int16_t weights[kWidth][kTileRowBytes], inputs[kTileRowBytes];
    for (int n = 0; n < kWidth; ++n) {
      for (int i = 0; i < kTileRowBytes; ++i) weights[n][i] = uint8_t(words_[right][i / 4][n] >> i % 4 * 8);
    }
    for (int m = 0; m < rows(sums); ++m) {
      for (int i = 0; i < kTileRowBytes; ++i) inputs[i] = reinterpret_cast<const int8_t*>(words_[left][m])[i];
      for (int n = 0; n < kWidth; ++n) {
        int32_t dot = 0;
        for (int i = 0; i < kTileRowBytes; ++i) dot += inputs[i] * weights[n][i];
        words_[sums][m][n] += dot;
      }
    }
  }

 private:
  static constexpr int kWidth = kTileRowBytes / 4;

  static void require(bool condition) {
    if (!condition) __builtin_trap();
  }

  static float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
  static float half_of(uint32_t word, int part) { return flushed(as_float(word >> 16 * part << 16)); }

  static float flushed(float x) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    return as_float(bits & 0x7F800000 ? bits : bits & 0x80000000);
  }

  int rows(int tile) const { return config_.rows[tile]; }

  int width(int tile) const {
    require(config_.row_bytes[tile] % 4 == 0);
    return config_.row_bytes[tile] / 4;
  }

  void check_shapes(int sums, int left, int right) const {
    require(sums != left && sums != right && left != right && rows(sums) > 0);
    require(rows(sums) == rows(left) && width(left) == rows(right) && width(sums) == width(right));
  }

  TileConfig config_;
  uint32_t words_[kTileCount][kTileHeight][kWidth];
};

thread_local TwinTiles twin_tiles;

inline void store_tile_config(TileConfig& config) { config = twin_tiles.config(); }
inline void load_tile_config(const TileConfig& config) { twin_tiles.configure(config); }

template <int Tile>
void zero_tile() {
  twin_tiles.zero(Tile);
}

template <int Tile>
void load_tile(const void* source, Index stride) {
  twin_tiles.load(Tile, source, stride);
}

template <int Tile>
void store_tile(void* target, Index stride) {
  twin_tiles.store(Tile, target, stride);
}

template <int Sums, int Left, int Right>
void dot_bfloat16_tiles() {
  twin_tiles.dot_bfloat16(Sums, Left, Right);
}

template <int Sums, int Left, int Right>
void dot_byte_tiles() {
  twin_tiles.dot_bytes(Sums, Left, Right);
}

}  // namespace
}  // namespace forerun
