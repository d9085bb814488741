// The AMX kernels on tiles in plain C++, so that they can be tested anywhere. It is far too slow to serve.
#define FORERUN_LANES 16
#define FORERUN_EMULATED_LANES
#include "portable.h"

namespace forerun {
namespace {

// The layout is that of `amx`. Register tiles change no bits, and small ones compile sooner.
constexpr int kPanelVectors = 2;
constexpr bool kPlanar = false;
constexpr int kDenseTileRows = 1;
constexpr int kQuantizedTileRows = 2;
constexpr int kE4m3TileRows = 1;
constexpr int kTileQueries = 1;

// As vcvtne2ps2bf16: to nearest even, with denormals as zeros and NaNs made quiet.
Words narrow_pairs(Floats first, Floats second) {
  uint32_t wide[2 * kLanes];
  uint16_t narrow[2 * kLanes];
  save(wide, first);
  save(wide + kLanes, second);
  for (int i = 0; i < 2 * kLanes; ++i) {
    uint32_t bits = wide[i], size = bits & 0x7FFFFFFF, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    narrow[i] = (size > 0x7F800000 ? bits | 0x400000 : size < 0x800000 ? bits - size : rounded) >> 16;
  }
  return load<Words>(narrow);
}

}  // namespace
}  // namespace forerun

#include "../amx/twin_tiles.h"
// The kernels come after what they are built from.
#include "../amx/kernel_set.h"

const forerun::KernelSet forerun::amx_twin_kernels = forerun::with_tiles(forerun::kKernelSet);
