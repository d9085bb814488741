#pragma once

#include "vector.h"

namespace forerun {
namespace {

// e^x to about two units in the last place. It is 0 below -87, stops growing at 88, and keeps a NaN.
FORERUN_INLINE Floats exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  x = min(splat(88), x);
  Floats shifted = fma(x, splat(kLog2E), splat(kRounder));
  Floats exponent = shifted - kRounder;
  Floats rest = fma(exponent, splat(-kLn2Low), fma(exponent, splat(-kLn2High), x));
  Floats series = splat(1.f / 720);
  FORERUN_UNROLL
  for (float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  Floats power = Floats((Words(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

}  // namespace
}  // namespace forerun
