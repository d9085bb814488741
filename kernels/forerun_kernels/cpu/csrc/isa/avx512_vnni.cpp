// AVX-512 without BF16. VNNI multiplies 16-bit integers twice as fast as floats, so bfloat16 goes in fixed point.
#define FORERUN_FIXED_POINT
#include "avx512.h"

namespace forerun {
namespace {

constexpr bool kPlanar = true;

FORERUN_INLINE Words widen_byte_words(const uint8_t* bytes) {
  return Words(_mm512_maskz_cvtepu8_epi32(-1, load<__m128i>(bytes)));
}

// Packing takes four lanes of each vector in turn.
FORERUN_INLINE Words nearest_shorts(Floats first, Floats second) {
  __m512i packed = _mm512_packs_epi32(_mm512_maskz_cvtps_epi32(-1, first), _mm512_maskz_cvtps_epi32(-1, second));
  return Words(_mm512_maskz_permutexvar_epi64(-1, __m512i{0, 2, 4, 6, 1, 3, 5, 7}, packed));
}

FORERUN_INLINE Floats dot_floats(Floats sum, Floats first, Floats second, const float* inputs) {
  return fma(second, splat(inputs[1]), fma(first, splat(inputs[0]), sum));
}

}  // namespace
}  // namespace forerun

#include "../simd/kernel_set.h"

const forerun::KernelSet forerun::avx512_vnni_kernels = forerun::kKernelSet;
