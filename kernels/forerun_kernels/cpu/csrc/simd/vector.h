// Vectors of FORERUN_LANES numbers, and what the compiler can do with them on any processor.
//
// Each file in isa/ includes this header, adds its own primitives and tile sizes, and then includes the kernels.
// Everything in simd/ has internal linkage and uses no template of the standard library, so that no code for
// one instruction set can be linked into another's.
#pragma once

#include <stdint.h>
#include <string.h>

#include "../operations.h"

// Vectors that are wider than the processor's take minutes to compile once they are inlined and unrolled.
#ifdef FORERUN_EMULATED_LANES
#define FORERUN_INLINE inline
#define FORERUN_UNROLL
#else
#define FORERUN_INLINE inline __attribute__((always_inline))
// Arrays of accumulators stay in registers only if every loop over them is unrolled.
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
#endif

namespace forerun {
namespace {

constexpr int kLanes = FORERUN_LANES;
constexpr int kLineBytes = 64;
constexpr float kInfinity = __builtin_inff();

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t>;

template <class T>
FORERUN_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FORERUN_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

template <class To, class From>
FORERUN_INLINE To convert(From lanes) {
  return __builtin_convertvector(lanes, To);
}

FORERUN_INLINE Floats splat(float value) { return value - Floats{}; }

FORERUN_INLINE Ints lane_numbers() {
  Ints numbers{};
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class V = Floats>
FORERUN_INLINE V load(const void* source) {
  V lanes;
  memcpy(&lanes, source, sizeof lanes);
  return lanes;
}

// Reads no more than `count` lanes, so that a tail goes through the same arithmetic as the body.
template <class V = Floats>
FORERUN_INLINE V load(const void* source, Index count, V padding = V{}) {
  if (__builtin_expect(count >= kLanes, 1)) return load<V>(source);
  V lanes = padding;
  if (count > 0) memcpy(&lanes, source, count * sizeof lanes[0]);
  return lanes;
}

template <class V>
FORERUN_INLINE void save(void* target, V lanes) {
  memcpy(target, &lanes, sizeof lanes);
}

template <class V>
FORERUN_INLINE void save(void* target, V lanes, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return save(target, lanes);
  V tail = lanes;
  if (count > 0) memcpy(target, &tail, count * sizeof tail[0]);
}

template <int N = kLanes, class Join>
FORERUN_INLINE float fold(Vector<float, N> lanes, Join join) {
  if constexpr (N == 2) {
    return join(lanes[0], lanes[1]);
  } else {
    Vector<float, N / 2> halves[2];
    memcpy(halves, &lanes, sizeof lanes);
    return fold<N / 2>(join(halves[0], halves[1]), join);
  }
}

FORERUN_INLINE float sum_of(Floats lanes) {
  return fold(lanes, [](auto a, auto b) { return a + b; });
}

FORERUN_INLINE float max_of(Floats lanes) {
  return fold(lanes, [](auto a, auto b) { return max(a, b); });
}

FORERUN_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

// Adding this leaves no bits for a fraction, in any number below 2^22.
constexpr float kRounder = 0x1.8p23f;

FORERUN_INLINE Floats nearest(Floats x) { return (x + kRounder) - kRounder; }

}  // namespace
}  // namespace forerun
