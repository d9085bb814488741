// Any little-endian processor: the compiler maps 4 lanes to SSE2, NEON or scalar code.
#define FORERUN_LANES 4
#include "portable.h"

namespace forerun {
namespace {

constexpr int kPanelVectors = 3;
constexpr bool kPlanar = false;
constexpr int kDenseTileRows = 3;
constexpr int kQuantizedTileRows = 2;
constexpr int kE4m3TileRows = 3;
constexpr int kTileQueries = 2;

}  // namespace
}  // namespace forerun

#include "../simd/kernel_set.h"

const forerun::KernelSet forerun::portable_kernels = forerun::kKernelSet;
