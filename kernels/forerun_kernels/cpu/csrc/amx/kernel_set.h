// The kernels that use tiles. They need what simd/kernel_set.h does, with 16 lanes, and also narrow_pairs and either
// tiles.h or twin_tiles.h. Every layout in memory stays as it is for vectors.
#pragma once

#include "../simd/kernel_set.h"
#include "attention.h"
#include "dense.h"
#include "quantized.h"

namespace forerun {
namespace {

template <int Bits, class Visit>
void with_tiled_codes(Index group_size, Visit visit) {
  if (group_size % SplitInputs::kSpan == 0) return visit(TiledCodes<Bits, SplitInputs, 2>{});
  visit(TiledCodes<Bits, ByteInputs<kStrip>, 1>{});
}

// Returns false for a format that stays on vectors.
template <class Visit>
bool with_tiled_format(const Matrix& matrix, Visit visit) {
  switch (matrix.format) {
    case Format::bfloat16: visit(TiledBfloat16{}); return true;
    case Format::int8: with_tiled_codes<8>(matrix.group_size, visit); return true;
    case Format::int4: with_tiled_codes<4>(matrix.group_size, visit); return true;
    default: return false;
  }
}

void linear_on_tiles(const Linear& op, Threads& threads) {
  if (op.x.rows == 0) return;
  if (!with_tiled_format(op.matrix, [&]<class W>(W) { linear_in<W>(op, threads); })) linear(op, threads);
}

Product tiled_product_for(const Matrix& shape) {
  Product product;
  return with_tiled_format(shape, [&](auto format) { product = {format, shape}; }) ? product : product_for(shape);
}

void mix_experts_on_tiles(const MixExperts& op, Threads& threads) {
  if (op.x.rows > 0) Mixture(op, threads, tiled_product_for).run();
}

constexpr KernelSet with_tiles(KernelSet kernels) {
  kernels.linear = linear_on_tiles;
  kernels.mix_experts = mix_experts_on_tiles;
  kernels.attend = attend_on_tiles;
  return kernels;
}

}  // namespace
}  // namespace forerun
