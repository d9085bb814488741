// Products of quantized weights whose groups are multiples of 128 inputs. The layout is that of `Quantized`.
//
// Scaling a strip's sums costs a quarter to a half as much as making them, so here 128 inputs share a scale and are summed
// as integers.
#pragma once

#include "formats.h"

namespace forerun {
namespace {

constexpr int kWideStrips = 4;
constexpr int kWideGroup = kWideStrips * kStrip;
constexpr bool kHasVnni = !CodeDot<4>::kShortSums;  // or, as in portable code, sums of 32 bits by other means

using WideGroup = Floats[kWideGroup / kLanes];

// Without VNNI a sum lies in two halves of 16 bits, each for two of every four inputs. They start from `start`, which
// centres the codes on 8, and may wrap on the way. They end within range, since the scale bounds each half's inputs.
struct NibbleInputs {
  static constexpr int kBits = 4, kCentre = 8;

  int8_t values[kWideGroup];
  uint32_t start;
  float scale, negated_sum;

  FORERUN_INLINE void round(const WideGroup& x) {
    Floats sizes{}, masses{}, sums{};
    for (Floats part : x) sizes = max(magnitude(part), sizes), masses += magnitude(part);
    Ints in_lower = (lane_numbers() & 2) == 0;
    float mass = kHasVnni ? 0 : max(sum_of(in_lower ? masses : 0), sum_of(in_lower ? 0 : masses));
    float largest = max(max_of(sizes), 1e-30f), share = mass / largest;
    scale = largest / (share * 127 > kMostMass ? __builtin_floorf(kMostMass / share) : 127);
    Floats factor = splat(1 / scale), rounded[kStripVectors];
    for (int strip = 0; strip < kWideStrips; ++strip) {
      FORERUN_UNROLL
      for (int v = 0; v < kStripVectors; ++v) sums += rounded[v] = nearest(x[strip * kStripVectors + v] * factor);
      save_bytes(values + strip * kStrip, rounded);
    }
    negated_sum = -sum_of(sums);
    Words offsets = Words(convert<Ints>(sums)) * uint32_t(-kCentre);
    uint32_t halves[2] = {};
    FORERUN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) halves[lane / 2 % 2] += offsets[lane];
    start = kHasVnni ? halves[0] + halves[1] : (halves[0] & 0xFFFF) | halves[1] << 16;
  }

  static FORERUN_INLINE Words part_of(Words codes, int part) { return codes >> 4 * part & 0x0F0F0F0F; }
  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) { return CodeDot<4>::add(sum, codes, inputs); }
  static FORERUN_INLINE Ints total(Ints sum) { return CodeDot<4>::total(sum); }

 private:
  static constexpr float kMostMass = 32767 / kCentre - kWideGroup / 4 - 1;  // rounding adds up to a half to each input
};

#ifdef FORERUN_FIXED_POINT
// Without VNNI, a product of bytes takes as many instructions as one of 16 bits, so the inputs keep 16. A word's even
// codes are multiplied first, and then its odd ones.
struct ShortInputs {
  static constexpr int kBits = 8, kCentre = 0;
  static constexpr uint32_t start = 0;

  int16_t values[kWideGroup];
  float scale, negated_sum;

  FORERUN_INLINE void round(const WideGroup& x) {
    Floats sizes{}, sums{};
    for (Floats part : x) sizes = max(magnitude(part), sizes);
    scale = max(max_of(sizes), 1e-30f) / (127 * 258);  // so that what 8 bits hold exactly stays exact
    Floats factor = splat(1 / scale);
    for (int v = 0; v < kWideGroup / kLanes; v += 2) {
      Floats first = nearest(x[v] * factor), second = nearest(x[v + 1] * factor);
      save(values + v * kLanes, nearest_shorts(evens_first(first), evens_first(second)));
      sums += first + second;
    }
    negated_sum = -sum_of(sums);
  }

  static FORERUN_INLINE Words part_of(Words codes, int part) {
    return part ? Words(Vector<uint16_t, 2 * kLanes>(codes) >> 8) : codes & 0x00FF00FF;
  }
  static FORERUN_INLINE Ints add(Ints sum, Words codes, uint32_t inputs) {
    return dot_shorts(sum, codes, Words{} + inputs);
  }
  static FORERUN_INLINE Ints total(Ints sum) { return sum; }

 private:
  static FORERUN_INLINE Floats evens_first(Floats x) {
    Floats moved{};
    FORERUN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) moved[lane] = x[lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2];
    return moved;
  }
};
#endif

// Each step of weights has two parts, and each part meets one word of a row's inputs.
template <class Inputs>
struct Wide : Quantized<Inputs::kBits> {
  using Base = Quantized<Inputs::kBits>;
  using Strip = typename Base::Strip;
  using Input = Inputs;

  static constexpr int kTileRows = kHasVnni ? kDenseTileRows : 12;
  static constexpr int kInputStrips = kWideStrips;

  static FORERUN_INLINE void prepare(const WideGroup& x, Input& input) { input.round(x); }

  // Without VNNI, a product needs a register of its own. So many rows take one vector of outputs at a time, which also
  // shares its unpacking among more of them.
  template <int R>
  static FORERUN_INLINE void multiply_group(const char* header, Strip strip, Index strips, const Input* x,
                                            Floats (*sums)[kPanelVectors], Prefetcher& ahead) {
    if constexpr (kHasVnni || R <= 3) {
      multiply_vectors<R, kPanelVectors>(header, 0, strip, strips, x, sums, ahead);
    } else {
      Prefetcher own;
      _Pragma("GCC unroll 1")
      for (int v = 0; v < kPanelVectors; ++v) {
        own = ahead.shifted(v * strip.plane_bytes + kGroupBytes);
        multiply_vectors<R, 1>(header, v, strip, strips, x, sums, own);
      }
      ahead = own.shifted((1 - kPanelVectors) * strip.plane_bytes - kGroupBytes);
    }
  }

 private:
  static constexpr int kUnrolled = 4;
  static constexpr Index kGroupBytes = kWideStrips * Base::kStripSteps * Strip::kStride;

  template <int R, int V>
  static FORERUN_INLINE void multiply_vectors(const char* header, int first, Strip strip, Index strips, const Input* x,
                                              Floats (*sums)[kPanelVectors], Prefetcher& ahead) {
    Ints dots[R][V];
    FORERUN_UNROLL
    for (int r = 0; r < R; ++r) {
      FORERUN_UNROLL
      for (int v = 0; v < V; ++v) dots[r][v] = Ints(Words{} + x[r].start);
    }
    strip.data = strip.at(0, first);
    auto* words = reinterpret_cast<const char*>(x->values);
    _Pragma("GCC unroll 1")
    for (Index steps = strips * Base::kStripSteps; steps > 0; steps -= kUnrolled, strip.skip(kUnrolled)) {
      ahead.after_reading<kUnrolled * Strip::kStride, V == 1 ? 1 : kPlanes>(strip.plane_bytes);
      FORERUN_UNROLL
      for (int part = 0; part < 2 * kUnrolled; ++part, words += sizeof(uint32_t)) {
        Words codes[V];
        FORERUN_UNROLL
        for (int v = 0; v < V; ++v) codes[v] = Input::part_of(load<Words>(strip.at(part / 2, v)), part % 2);
        FORERUN_UNROLL
        for (int r = 0; r < R; ++r) {
          FORERUN_UNROLL
          for (int v = 0; v < V; ++v) {
            dots[r][v] = Input::add(dots[r][v], codes[v], load<uint32_t>(words + r * sizeof(Input)));
          }
        }
      }
    }
    FORERUN_UNROLL
    for (int v = 0; v < V; ++v) {
      Floats scale = Base::scales(header, first + v), zero = Base::zeros(header, first + v) - float(Input::kCentre);
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) {
        Floats dot = fma(zero, splat(x[r].negated_sum), convert<Floats>(Input::total(dots[r][v])));
        sums[r][first + v] = fma(dot, scale * x[r].scale, sums[r][first + v]);
      }
    }
  }
};

// Returns false if the matrix has no such product. With VNNI, 8-bit weights keep a scale for every strip of inputs,
// since coarser inputs would be their largest error.
template <class Visit>
bool with_wide_format(const Matrix& matrix, Visit visit) {
  if (matrix.group_size % kWideGroup != 0) return false;
  if (matrix.format == Format::int4) return visit(Wide<NibbleInputs>{}), true;
#ifdef FORERUN_FIXED_POINT
  if constexpr (!kHasVnni) {
    if (matrix.format == Format::int8) return visit(Wide<ShortInputs>{}), true;
  }
#endif
  return false;
}

}  // namespace
}  // namespace forerun
