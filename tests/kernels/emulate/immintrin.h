// Under `make emulate`, the AVX-512 files find this in place of the compiler's header. It has the intrinsics that they
// use, lane by lane as Intel's manual defines them, for a processor with AVX2. It takes the kernels' floating-point
// mode for granted: to nearest, with denormals as zeros.
#pragma once

#include <stdint.h>

namespace emulated {

template <class T, int Bytes = 64>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};

template <class T, int Bytes = 64>
using Lanes = typename VectorOf<T, Bytes>::Type;

// A vector of T whose lanes are lane(i), or zero where the mask has no bit.
template <class T, int Bytes = 64, class Lane>
__attribute__((noinline)) static Lanes<T, Bytes> each(Lane lane, uint64_t mask = -1) {
  T lanes[Bytes / sizeof(T)];
  for (unsigned i = 0; i < Bytes / sizeof(T); ++i) lanes[i] = mask >> i & 1 ? T(lane(i)) : T(0);
  return __builtin_bit_cast(Lanes<T, Bytes>, lanes);
}

static inline uint16_t to_bfloat16(float x) {
  uint32_t bits = __builtin_bit_cast(uint32_t, x);
  if ((bits & 0x7F800000) == 0) return bits >> 16 & 0x8000;
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulated

using emulated::each, emulated::Lanes;
using __m128i = Lanes<long long, 16>;
using __m256i = Lanes<long long, 32>;
using __m512i = Lanes<long long>;
using __m512bh = Lanes<short>;
using __m512 = Lanes<float>;
using __mmask8 = uint8_t;
using __mmask16 = uint16_t;
using __mmask32 = uint32_t;

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

__attribute__((noinline)) static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  struct Halves {
    Lanes<float, 32> low, high;
  } x = __builtin_bit_cast(Halves, a), y = __builtin_bit_cast(Halves, b), z = __builtin_bit_cast(Halves, c);
  return __builtin_bit_cast(__m512, Halves{__builtin_ia32_vfmaddps256(x.low, y.low, z.low),
                                           __builtin_ia32_vfmaddps256(x.high, y.high, z.high)});
}

// The odd inputs come first.
static inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  auto x = Lanes<uint32_t>(a), y = Lanes<uint32_t>(b);
  sum = _mm512_fmadd_ps(__m512(x & 0xFFFF0000), __m512(y & 0xFFFF0000), sum);
  return _mm512_fmadd_ps(__m512(x << 16), __m512(y << 16), sum);
}

static inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  return each<short>([&](int i) { return emulated::to_bfloat16(i < 16 ? low[i] : high[i - 16]); });
}

static inline __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i a) {
  return each<float>([x = Lanes<_Float16, 32>(a)](int i) { return x[i]; }, mask);
}

static inline __m256i _mm512_maskz_cvtps_ph(__mmask16 mask, __m512 a, int) {
  return __m256i(each<_Float16, 32>([&](int i) { return a[i]; }, mask));
}

static inline __m512i _mm512_maskz_cvtps_epi32(__mmask16 mask, __m512 a) {
  return __m512i(each<int32_t>([&](int i) { return __builtin_ia32_cvtss2si(Lanes<float, 16>{a[i]}); }, mask));
}

static inline __m512i _mm512_maskz_cvtepu8_epi32(__mmask16 mask, __m128i a) {
  return __m512i(each<int32_t>([x = Lanes<uint8_t, 16>(a)](int i) { return x[i]; }, mask));
}

static inline __m512i _mm512_packs_epi32(__m512i a, __m512i b) {
  return __m512i(each<int16_t>([&](int i) {
    int32_t x = Lanes<int32_t>(i % 8 < 4 ? a : b)[i / 8 * 4 + i % 4];
    return x < INT16_MIN ? INT16_MIN : x > INT16_MAX ? INT16_MAX : x;
  }));
}

static inline __m512i _mm512_maskz_permutexvar_epi64(__mmask8 mask, __m512i index, __m512i a) {
  return each<long long>([&](int i) { return a[index[i] & 7]; }, mask);
}

static inline __m512i _mm512_mask_permutexvar_epi16(__m512i others, __mmask32 mask, __m512i index, __m512i a) {
  return __m512i(
      each<short>([&](int i) { return mask >> i & 1 ? __m512bh(a)[__m512bh(index)[i] & 31] : __m512bh(others)[i]; }));
}

static inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  return __m512i(each<int8_t>([x = Lanes<int8_t>(a), index = Lanes<int8_t>(b)](int i) {
    return index[i] < 0 ? 0 : x[i / 16 * 16 + (index[i] & 15)];
  }));
}

static inline __m512i _mm512_maskz_broadcast_i32x4(__mmask16 mask, __m128i a) {
  return __m512i(each<int32_t>([x = Lanes<int32_t, 16>(a)](int i) { return x[i % 4]; }, mask));
}

static inline __m512i _mm512_set1_epi16(short value) { return __m512i(__m512bh{} + value); }

template <class... Bytes>
static inline __m128i _mm_setr_epi8(Bytes... bytes) {
  return __m128i(Lanes<int8_t, 16>{int8_t(bytes)...});
}

static inline __mmask16 _mm512_movepi32_mask(__m512i a) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (Lanes<uint32_t>(a)[i] >> 31) << i;
  return mask;
}

static inline __mmask32 _mm512_testn_epi16_mask(__m512i a, __m512i b) {
  unsigned mask = 0;
  for (int i = 0; i < 32; ++i) mask |= unsigned(__m512bh(a & b)[i] == 0) << i;
  return mask;
}
