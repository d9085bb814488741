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

FORERUN_INLINE Words narrow_pairs(Floats first, Floats second) { return Words(_mm512_cvtne2ps_pbh(second, first)); }

FORERUN_INLINE Floats dot_pairs(Floats sum, Words weights, uint32_t inputs) {
  return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(Words{} + inputs));
}

// The low or high byte of each 16 bits, as a bfloat16 of 2^-8 times its value. Subnormal codes come from a table.
FORERUN_INLINE Words widen_e4m3(Words codes, int byte) {
  using Shorts = Vector<uint16_t, 2 * kLanes>;
  constexpr Shorts kSubnormals = {0, 0x3700, 0x3780, 0x37C0, 0x3800, 0x3820, 0x3840, 0x3860};
  Shorts slots = Shorts(codes);
  Words normal = (Words(byte ? slots >> 4 : slots << 4) & 0x07F007F0) | 0x38003800;
  __m512i low = __m512i(byte ? slots >> 8 : slots);
  __mmask32 subnormal = _mm512_testn_epi16_mask(low, _mm512_set1_epi16(0x78));
  Words size = Words(_mm512_mask_permutexvar_epi16(__m512i(normal), subnormal, low, __m512i(kSubnormals)));
  return size | (Words(byte ? slots : slots << 8) & 0x80008000);
}

FORERUN_INLINE Words e2m1_integers(Words codes) {
  __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(-1, table), __m512i(codes)));
}

template <int Bits>
struct CodeDot {
  static constexpr int kOffset = 0;
  static constexpr bool kShortSums = false;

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
