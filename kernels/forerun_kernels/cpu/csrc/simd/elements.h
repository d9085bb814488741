// The floating-point types that weights and caches are stored in.
//
// They are read a pair at a time: 2 * kLanes elements that widen to two vectors, its parts. A pair of bfloat16 or FP8
// interleaves its parts, so that either is one shift or mask away.
#pragma once

#include "vector.h"

namespace forerun {
namespace {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // E4M3, of caches

constexpr int kPair = 2 * kLanes;

template <class T>
constexpr Index pair_offset(Index lane, Index part) {
  return part * kLanes + lane;
}

template <>
constexpr Index pair_offset<Bfloat16>(Index lane, Index part) {
  return 2 * lane + part;
}

template <>
constexpr Index pair_offset<Float8>(Index lane, Index part) {
  return 2 * lane + part;
}

FORERUN_INLINE Floats load_part(const float* pair, int part) { return load(pair + part * kLanes); }
FORERUN_INLINE Floats load_part(const Float16* pair, int part) {
  return widen_half(load<Halves>(pair + part * kLanes));
}

FORERUN_INLINE Floats load_part(const Bfloat16* pair, int part) {
  Words both = load<Words>(pair);
  return Floats(part ? upper_halves(both) : both << 16);
}

// One bit lower, a code is the float16 of a 256th of its value. A NaN's full fields carry into the exponent's top bit.
FORERUN_INLINE Floats load_part(const Float8* pair, int part) {
  Halves both = load<Halves>(pair), lowered = Halves(Vector<int16_t>(part ? both : both << 8) >> 1) & 0xBF80;
  return widen_half(lowered | ((lowered + 0x80) & 0x4000)) * 256.0f;
}

// The first `count` lanes, rounded to nearest even, in their natural order.
FORERUN_INLINE void save_rounded(float* target, Floats x, Index count) { save(target, x, count); }
FORERUN_INLINE void save_rounded(Float16* target, Floats x, Index count) { save(target, narrow_half(x), count); }

FORERUN_INLINE void save_rounded(Bfloat16* target, Floats x, Index count) {
  Words rounded = (Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) >> 16;
  save(target, convert<Halves>(x == x ? rounded : Words{} + 0x7FC0), count);
}

// Finite values stop at 448. Adding 2^14 leaves a subnormal's code in the lowest bits.
FORERUN_INLINE void save_rounded(Float8* target, Floats x, Index count) {
  Floats size = min(magnitude(x), splat(448));
  Words normal = (Words(size) - ((127 - 7) << 23) + 0x7FFFF + (Words(size) >> 20 & 1)) >> 20;
  Words code = size < 0x1p-6f ? Words(size + 0x1p14f) - Words(splat(0x1p14f)) : normal;
  code = magnitude(x) < kInfinity ? code | (Words(x) >> 24 & 0x80) : Words{} + 0x7F;
  save(target, convert<Vector<uint8_t>>(code), count);
}

template <class Visit>
void with_element(Format format, Visit visit) {
  if (format == Format::e4m3) return visit(Float8{});
  if (format == Format::bfloat16) return visit(Bfloat16{});
  if (format == Format::float16) return visit(Float16{});
  visit(float{});
}

}  // namespace
}  // namespace forerun
