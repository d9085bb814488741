// AVX2 without VNNI.
#include "avx2.h"

namespace forerun {
namespace {

// Integer sums may be reordered, and given intrinsics GCC does so until the accumulators spill.
FORERUN_INLINE Ints dot_shorts(Ints sum, Words weights, Words inputs) {
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(weights), "x"(inputs));
  return sum;
}

FORERUN_INLINE Ints add_neighbours(__m256i shorts) { return Ints(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1))); }

template <int Bits>
struct CodeDot;

// Two products of 255 and 127 would saturate 16 bits, so the codes are centred and their signs moved across.
template <>
struct CodeDot<8> {
  static constexpr int kOffset = 128;

  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) {
    __m256i centred = __m256i(codes ^ 0x80808080);
    __m256i signed_inputs = _mm256_sign_epi8(_mm256_set1_epi32(inputs), centred);
    return dot_shorts(sum, Words(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), signed_inputs)), Words{} + 0x00010001);
  }

  static FORERUN_INLINE Ints total(Ints sum) { return sum; }
};

// A strip puts 16 products of at most 15 * 127 in each 16-bit half, which holds them.
template <>
struct CodeDot<4> {
  static constexpr int kOffset = 0;
  static constexpr bool kShortSums = true;

  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) {
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                 : "+x"(sum), "=x"(products)
                 : "x"(codes), "x"(Words{} + inputs));
    return sum;
  }

  static FORERUN_INLINE Ints total(Ints sum) { return add_neighbours(__m256i(sum)); }
};

}  // namespace
}  // namespace forerun

#include "../simd/kernel_set.h"

const forerun::KernelSet forerun::avx2_kernels = forerun::kKernelSet;
