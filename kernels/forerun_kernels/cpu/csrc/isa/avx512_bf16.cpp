// AVX-512 with BF16, without AMX and with it. One file holds both, since they share all but three kernels.
#include "avx512.h"

namespace forerun {
namespace {

constexpr bool kPlanar = false;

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

}  // namespace
}  // namespace forerun

#include "../amx/tiles.h"
// The kernels come after what they are built from.
#include "../amx/kernel_set.h"

const forerun::KernelSet forerun::avx512_bf16_kernels = forerun::kKernelSet;
const forerun::KernelSet forerun::amx_kernels = forerun::with_tiles(forerun::kKernelSet);
