// bfloat16 weights as 16-bit integers, for a processor that multiplies those faster than floats.
//
// Each group of a weight's row, and of a row of inputs, is scaled by its Euclidean length. The two lengths bound the
// dot product, so a whole group is summed exactly in 32 bits, while a typical number keeps 11 or 12 bits. A weight's
// scale is a power of two, so only the weights far below their group's typical size are rounded at all.
#pragma once

#include "elements.h"
#include "panel.h"

namespace forerun {
namespace {

// A header is kPanel exponents, a byte each. A step is a word for each output, whose halves are consecutive inputs.
struct Fixed {
  static constexpr int kTileRows = kDenseTileRows;
  static constexpr int kHeaderBytes = kPanel;
  static constexpr int kStripBytes = kStrip * kPanel * sizeof(int16_t);
  static constexpr int kInputStrips = 4;
  static constexpr int kGroup = kInputStrips * kStrip;
  static constexpr int kStripSteps = kStrip / 2;

  using Strip = Steps<sizeof(Words)>;
  using Group = Floats[kGroup / kLanes];

  struct Input {
    int16_t values[kGroup];
    float scale;
  };

  static FORERUN_INLINE void prepare(const Group& x, Input& input) {
    input.scale = least_scale(x, kLongestInputs);
    round_to(x, input.scale, input.values);
  }

  // Returns the exponent for the header. That of infinity stands for any weights that are not finite.
  static FORERUN_INLINE uint8_t encode(const Group& weights, int16_t (&values)[kGroup]) {
    float least = least_scale(weights, kLargest);
    uint32_t exponent = least < kInfinity ? (load<uint32_t>(&least) + 0x7FFFFF) >> 23 : 0xFF, bits = exponent << 23;
    round_to(weights, load<float>(&bits), values);
    return exponent;
  }

  static FORERUN_INLINE Floats scales(const char* header, int vector) {
    return Floats(widen_byte_words(reinterpret_cast<const uint8_t*>(header) + vector * kLanes) << 23);
  }

  static FORERUN_INLINE Floats weights(const char* header, Strip strip, int input, int vector) {
    Words both = load<Words>(strip.at(input / 2, vector));
    return convert<Floats>(Ints(input % 2 ? both : both << 16) >> 16) * scales(header, vector);
  }

  // The sums stay in memory, since the integers take every register.
  template <int R>
  static FORERUN_INLINE void multiply_group(const char* header, Strip strip, Index strips, const Input* x,
                                            Floats (*sums)[kPanelVectors], Prefetcher& ahead) {
    Ints dots[R][kPanelVectors] = {};
    const int16_t* values = x->values;
    _Pragma("GCC unroll 1")
    for (const int16_t* end = values + strips * kStrip; values < end; values += 2 * kUnrolled, strip.skip(kUnrolled)) {
      strip.fetch_for<kUnrolled>(ahead);
      FORERUN_UNROLL
      for (int step = 0; step < kUnrolled; ++step) {
        Words column[kPanelVectors];
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) column[v] = load<Words>(strip.at(step, v));
        FORERUN_UNROLL
        for (int r = 0; r < R; ++r) {
          Words pair = Words{} + load<uint32_t>(reinterpret_cast<const char*>(values + 2 * step) + r * sizeof(Input));
          FORERUN_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            dots[r][v] = dot_shorts(dots[r][v], column[v], pair);
          }
        }
      }
    }
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats scale = scales(header, v);
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) sums[r][v] = fma(convert<Floats>(dots[r][v]) * scale, splat(x[r].scale), sums[r][v]);
    }
  }

 private:
  static constexpr int kUnrolled = 4;
  // Rounding lengthens a group by less than 6, so the product of the two lengths stays below 2^31.
  static constexpr float kLargest = 32760, kLongestInputs = 65500;

  // The least scale at which no number exceeds kLargest and the group is no longer than `longest`. It keeps a NaN.
  static FORERUN_INLINE float least_scale(const Group& x, float longest) {
    Floats sizes[2] = {}, squares[2] = {};
    FORERUN_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) sizes[v % 2] = max(magnitude(x[v]), sizes[v % 2]);
    // Within these, neither the scale nor the reciprocal that keeps the squares in range is denormal.
    float largest = max(max_of(max(sizes[0], sizes[1])), 1e-30f), unit = min(largest, 1e30f);
    FORERUN_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) {
      Floats part = x[v] * (1 / unit);
      squares[v % 2] = fma(part, part, squares[v % 2]);
    }
    return max(largest / kLargest, __builtin_sqrtf(sum_of(squares[0] + squares[1])) / longest * unit);
  }

  static FORERUN_INLINE void round_to(const Group& x, float scale, int16_t (&values)[kGroup]) {
    Floats factor = splat(1 / scale);
    for (int v = 0; v < kGroup / kLanes; v += 2)
      save(values + v * kLanes, nearest_shorts(x[v] * factor, x[v + 1] * factor));
  }
};

}  // namespace
}  // namespace forerun
