// The shapes of AMX's eight tile registers, in the form that the processor reads.
#pragma once

#include "../operations.h"

namespace forerun {
namespace {

constexpr int kTileCount = 8, kTileHeight = 16, kTileRowBytes = 64;

// What is not used must be zero.
struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

static_assert(sizeof(TileConfig) == 64);

}  // namespace
}  // namespace forerun
