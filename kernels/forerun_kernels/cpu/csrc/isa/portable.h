// The primitives in plain C++, for any number of lanes.
#pragma once

#include "../simd/vector.h"

namespace forerun {
namespace {

// Not fused, since the processor may have no instruction for that.
FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

FORERUN_INLINE Floats dot_floats(Floats sum, Floats first, Floats second, const float* inputs) {
  return sum + first * inputs[0] + second * inputs[1];
}

FORERUN_INLINE unsigned set_lanes(Ints mask) {
  Ints bits = mask & 1 << lane_numbers();
  unsigned set = 0;
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) set |= bits[lane];
  return set;
}

// The difference between the exponent biases of float32 and float16, in a float32's exponent field.
constexpr int32_t kRebias = (127 - 15) << 23;

// Neither conversion makes a denormal float32, which would be flushed to zero.
FORERUN_INLINE Floats widen_half(Halves halves) {
  Words bits = convert<Words>(halves);
  Ints size = Ints(bits & 0x7FFF);
  Ints normal = (size << 13) + kRebias + ((size >= 0x7C00) & kRebias);
  Ints subnormal = Ints(convert<Floats>(size) * 0x1p-24f);
  return Floats(Words(size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

FORERUN_INLINE Halves narrow_half(Floats x) {
  Floats size = magnitude(x);
  Words normal = (Words(size) - kRebias + 0xFFF + (Words(size) >> 13 & 1)) >> 13;
  Words bits = size < 0x1p-14f ? Words(size + 0.5f) - Words(splat(0.5f)) : normal;
  bits = size >= 0x1p16f ? Words{} + 0x7C00 : bits;
  bits = size != size ? Words{} + 0x7E00 : bits;
  return convert<Halves>(bits | (Words(x) >> 16 & 0x8000));
}

FORERUN_INLINE Words upper_halves(Words x) { return x & 0xFFFF0000; }

FORERUN_INLINE Floats widen_bytes(const uint8_t* bytes) {
  Ints wide{};
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = bytes[lane];
  return convert<Floats>(wide);
}

// There may be no byte shuffle. Twice the eight sizes are 0, 1, 2, 3, 4, 6, 8 and 12.
FORERUN_INLINE Words e2m1_integers(Words words) {
  using Bytes = Vector<int8_t, 4 * kLanes>;
  Bytes codes = Bytes(words), low = codes & 7, negative = codes > 7;
  Bytes size = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
  return Words((size ^ negative) - negative + 12);
}

template <int Bits>
struct CodeDot {
  static constexpr int kOffset = 0;
  static constexpr bool kShortSums = false;

  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) {
    using Shorts = Vector<int16_t, 2 * kLanes>;
    Words spread = Words{} + inputs;
    Shorts even = Shorts(codes & 0x00FF00FF) * (Shorts(spread << 8 & 0xFF00FF00) >> 8);
    Shorts odd = Shorts(codes >> 8 & 0x00FF00FF) * (Shorts(spread & 0xFF00FF00) >> 8);
    return sum + add_neighbours(Words(even)) + add_neighbours(Words(odd));
  }

  static FORERUN_INLINE Ints total(Ints sum) { return sum; }

 private:
  static FORERUN_INLINE Ints add_neighbours(Words shorts) { return (Ints(shorts << 16) >> 16) + (Ints(shorts) >> 16); }
};

}  // namespace
}  // namespace forerun
