// Products of integers with VNNI, at either width.
#pragma once

#include "../simd/vector.h"

// Given the intrinsics, GCC 12 copies every accumulator to another register and back. Unless it is told otherwise, the
// assembler takes AVX-512's encoding at any width. `make emulate` brings its own definition.
#ifndef FORERUN_VNNI
#if FORERUN_LANES == 8
#define FORERUN_VNNI(name, sum, a, b) asm("%{vex%} " #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
#define FORERUN_VNNI(name, sum, a, b) asm(#name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif
#endif

namespace forerun {
namespace {

FORERUN_INLINE Ints dot_shorts(Ints sum, Words weights, Words inputs) {
  FORERUN_VNNI(vpdpwssd, sum, weights, inputs);
  return sum;
}

template <int Bits>
struct CodeDot {
  static constexpr int kOffset = 0;
  static constexpr bool kShortSums = false;

  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) {
    FORERUN_VNNI(vpdpbusd, sum, codes, Words{} + inputs);
    return sum;
  }

  static FORERUN_INLINE Ints total(Ints sum) { return sum; }
};

}  // namespace
}  // namespace forerun
