// The floating-point types that weights and caches are stored in.
//
// They are read a pair at a time: 2 * kLanes elements that widen to two vectors, its parts. A bfloat16 pair
// interleaves its parts, so that either is one shift or mask away.
#pragma once

#include "vector.h"

namespace forerun {
namespace {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr int kPair = 2 * kLanes;

template <class T>
constexpr Index pair_offset(Index lane, Index part) {
  return part * kLanes + lane;
}

template <>
constexpr Index pair_offset<Bfloat16>(Index lane, Index part) {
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

// The first `count` lanes, rounded to nearest even, in their natural order.
FORERUN_INLINE void save_rounded(float* target, Floats x, Index count) { save(target, x, count); }
FORERUN_INLINE void save_rounded(Float16* target, Floats x, Index count) { save(target, narrow_half(x), count); }

FORERUN_INLINE void save_rounded(Bfloat16* target, Floats x, Index count) {
  Words rounded = (Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) >> 16;
  save(target, convert<Halves>(x == x ? rounded : Words{} + 0x7FC0), count);
}

template <class Visit>
void with_element(Format format, Visit visit) {
  if (format == Format::bfloat16) return visit(Bfloat16{});
  if (format == Format::float16) return visit(Float16{});
  visit(float{});
}

}  // namespace
}  // namespace forerun
