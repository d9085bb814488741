// Inputs rounded to 8 bits, for the formats that multiply integers.
#pragma once

#include "panel.h"

namespace forerun {
namespace {

// Each strip of inputs has its own scale, so that an outlier coarsens only 31 neighbours. Each `Span` of them has a
// sum, which takes the codes' zero point out of a product.
template <int Span>
struct ByteInputs {
  int8_t values[kStrip];
  float scale, negated_sums[kStrip / Span];

  FORERUN_INLINE void round(const Floats (&x)[kStripVectors]) {
    Floats sizes{};
    for (Floats part : x) sizes = max(magnitude(part), sizes);
    float largest = max(max_of(sizes), 1e-30f);
    for (int span = 0; span < kStrip / Span; ++span) {
      Floats sum{};
      for (int v = span * Span / kLanes; v < (span + 1) * Span / kLanes; ++v) {
        Floats rounded = nearest(x[v] * (127 / largest));
        save(values + v * kLanes, convert<Vector<int8_t>>(convert<Ints>(rounded)));
        sum += rounded;
      }
      negated_sums[span] = -sum_of(sum);
    }
    scale = largest / 127;
  }
};

}  // namespace
}  // namespace forerun
