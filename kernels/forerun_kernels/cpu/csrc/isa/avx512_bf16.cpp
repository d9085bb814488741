// AVX-512 with BF16 and VNNI: 32 registers of 16 lanes.
#include <immintrin.h>

#define FORERUN_LANES 16
#include "../simd/vector.h"

namespace forerun {
namespace {

constexpr int kPanelVectors = 2;
constexpr bool kPlanar = false;
constexpr int kDenseTileRows = 12;
constexpr int kQuantizedTileRows = 6;
constexpr int kTileQueries = 5;

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FORERUN_INLINE unsigned set_lanes(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
FORERUN_INLINE Floats widen_half(Halves bits) { return _mm512_maskz_cvtph_ps(-1, __m256i(bits)); }
FORERUN_INLINE Halves narrow_half(Floats x) { return Halves(_mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT)); }

FORERUN_INLINE Words upper_halves(Words x) { return x & 0xFFFF0000; }

FORERUN_INLINE Floats widen_bytes(const uint8_t* bytes) {
  return convert<Floats>(Ints(_mm512_maskz_cvtepu8_epi32(-1, load<__m128i>(bytes))));
}

FORERUN_INLINE Words narrow_pairs(Floats first, Floats second) { return Words(_mm512_cvtne2ps_pbh(second, first)); }

FORERUN_INLINE Floats dot_pairs(Floats sum, Words weights, uint32_t inputs) {
  return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(Words{} + inputs));
}

template <int Bits>
struct CodeDot {
  static constexpr int kOffset = 0;

  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) {
    // Given the intrinsic, GCC 12 copies every accumulator to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(Words{} + inputs));
    return sum;
  }

  static FORERUN_INLINE Ints total(Ints sum) { return sum; }
};

}  // namespace
}  // namespace forerun

#include "../simd/kernel_set.h"

const forerun::KernelSet forerun::avx512_bf16_kernels = forerun::kKernelSet;
