// AVX2 with FMA and F16C, but for the products of integers: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 8
#define FORERUN_FIXED_POINT
#include "../simd/vector.h"

namespace forerun {
namespace {

constexpr int kPanelVectors = 3;
constexpr bool kPlanar = true;
constexpr int kDenseTileRows = 4;
constexpr int kQuantizedTileRows = 4;
constexpr int kE4m3TileRows = 4;
constexpr int kTileQueries = 3;

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE unsigned set_lanes(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
FORERUN_INLINE Floats widen_half(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
FORERUN_INLINE Halves narrow_half(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// The mask stays in memory, since a full tile leaves no register for it.
FORERUN_INLINE Words upper_halves(Words x) {
  static constexpr Words kMask = Words{} + 0xFFFF0000;
  asm("vpand %1, %0, %0" : "+x"(x) : "m"(kMask));
  return x;
}

FORERUN_INLINE Words widen_byte_words(const uint8_t* bytes) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
}

FORERUN_INLINE Floats widen_bytes(const uint8_t* bytes) { return convert<Floats>(Ints(widen_byte_words(bytes))); }

FORERUN_INLINE Words nearest_shorts(Floats first, Floats second) {
  return Words(
      _mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second)), 0xD8));
}

// The pair is summed first, since one row would otherwise wait on a chain of fused products. Given a plain addition,
// GCC puts it off until the accumulators spill.
FORERUN_INLINE Floats dot_floats(Floats sum, Floats first, Floats second, const float* inputs) {
  asm volatile("vaddps %1, %0, %0" : "+x"(sum) : "x"(fma(second, splat(inputs[1]), first * inputs[0])));
  return sum;
}

FORERUN_INLINE Words e2m1_integers(Words codes) {
  __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(codes)));
}

}  // namespace
}  // namespace forerun
