// Inputs rounded to 8 bits, for the formats that multiply integers.
#pragma once

#include "panel.h"

namespace forerun {
namespace {

// Stores a strip of whole numbers. Vector by vector, GCC would move each byte by itself.
FORERUN_INLINE void save_bytes(int8_t* target, const Floats* rounded) {
  Ints words[kStripVectors];
  FORERUN_UNROLL
  for (int v = 0; v < kStripVectors; ++v) words[v] = convert<Ints>(rounded[v]);
  save(target, convert<Vector<int8_t, kStrip>>(convert<Vector<int16_t, kStrip>>(load<Vector<int32_t, kStrip>>(words))));
}

// Each strip of inputs has its own scale, so that an outlier coarsens only 31 neighbours. Each `Span` of them has a
// sum, which takes the codes' zero point out of a product.
template <int Span>
struct ByteInputs {
  int8_t values[kStrip];
  float scale, negated_sums[kStrip / Span];

  FORERUN_INLINE void round(const Floats (&x)[kStripVectors]) {
    Floats sizes{}, rounded[kStripVectors];
    FORERUN_UNROLL
    for (Floats part : x) sizes = max(magnitude(part), sizes);
    float largest = max(max_of(sizes), 1e-30f);
    FORERUN_UNROLL
    for (int span = 0; span < kStrip / Span; ++span) {
      Floats sum{};
      FORERUN_UNROLL
      for (int v = span * Span / kLanes; v < (span + 1) * Span / kLanes; ++v) {
        sum += rounded[v] = nearest(x[v] * (127 / largest));
      }
      negated_sums[span] = -sum_of(sum);
    }
    save_bytes(values, rounded);
    scale = largest / 127;
  }
};

}  // namespace
}  // namespace forerun
