// AVX-512 with VNNI: 32 registers of 16 lanes.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 16
#include "vnni.h"

namespace forerun {
namespace {

constexpr int kPanelVectors = 2;
constexpr int kDenseTileRows = 12;
constexpr int kQuantizedTileRows = 6;
constexpr int kE4m3TileRows = 10;
constexpr int kTileQueries = 5;

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FORERUN_INLINE unsigned set_lanes(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
FORERUN_INLINE Floats widen_half(Halves bits) { return _mm512_maskz_cvtph_ps(-1, __m256i(bits)); }
FORERUN_INLINE Halves narrow_half(Floats x) { return Halves(_mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT)); }

FORERUN_INLINE Words upper_halves(Words x) { return x & 0xFFFF0000; }

FORERUN_INLINE Floats widen_bytes(const uint8_t* bytes) {
  return convert<Floats>(Ints(_mm512_maskz_cvtepu8_epi32(-1, load<__m128i>(bytes))));
}

FORERUN_INLINE Words e2m1_integers(Words codes) {
  __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(-1, table), __m512i(codes)));
}

}  // namespace
}  // namespace forerun
