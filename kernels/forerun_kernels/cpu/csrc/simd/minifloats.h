// Weights that stay floats of 8 or 4 bits in memory, and are decoded exactly in registers.
//
// Either format decodes to a power of two times the true value. The row scales take that out again, times kUnit.
#pragma once

#include "formats.h"

namespace forerun {
namespace {

// A header is kPanel float32 scales, which multiply a whole group's sums. A step is four inputs for each output, in
// 16-bit slots: the first two are the low bytes of two slots, and the others are their high bytes.
struct E4m3 {
  static constexpr bool kScalesSums = true;
  static constexpr int kTileRows = kE4m3TileRows;
  static constexpr int kHeaderBytes = kPanel * sizeof(float);
  static constexpr int kStripBytes = kStrip * kPanel;
  static constexpr int kInputStrips = 1;
  static constexpr int kWordCodes = 4;
  static constexpr int kStripSteps = kStrip / kWordCodes;
  static constexpr float kUnit = 256;

  using Strip = Steps<sizeof(Words)>;
#ifdef __AVX512BF16__
  using Widened = DenseBfloat16;
  static constexpr int slot(int lane, int part) { return pair_offset<Bfloat16>(lane, part); }
#else
  using Widened = Dense<Float16>;
  static constexpr int slot(int lane, int part) { return pair_offset<Float16>(lane, part); }
#endif
  using Input = Widened::Input;

  static FORERUN_INLINE void put(char* step, int lane, const uint8_t* codes) {
    for (int part = 0; part < 2; ++part)
      save(step + 2 * slot(lane, part), uint16_t(codes[part] | codes[part + 2] << 8));
  }

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) { Widened::prepare(x, input); }

  template <int R>
  static FORERUN_INLINE void multiply(Strip strip, const Input* x, Sums<R>& sums, Prefetcher& ahead) {
    _Pragma("GCC unroll 1")
    for (int pair = 0; pair < kStrip / 2; pair += 2, strip.skip(1)) {
      strip.fetch_for<1>(ahead);
      FORERUN_UNROLL
      for (int byte = 0; byte < 2; ++byte) add_pair<R>(strip, byte, x, pair + byte, sums);
    }
  }

 private:
  template <int R>
  static FORERUN_INLINE void add_pair(Strip strip, int byte, const Input* x, int pair, Sums<R>& sums) {
#ifdef __AVX512BF16__
    Words column[kPanelVectors];
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) column[v] = widen_e4m3(load<Words>(strip.at(0, v)), byte);
    FORERUN_UNROLL
    for (int r = 0; r < R; ++r) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = dot_pairs(sums[r][v], column[v], x[r].pairs[pair]);
    }
#else
    // With a zero put before its exponent, a code is a float16, subnormals included.
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      auto slots = load<Vector<uint16_t, kPair> >(strip.at(0, v));
      auto both = Words(Vector<int16_t, kPair>(byte ? slots : slots << 8) >> 1) & 0xBF80BF80;
      Halves parts[2];
      memcpy(parts, &both, sizeof both);
      Floats first = widen_half(parts[0]), second = widen_half(parts[1]);
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) sums[r][v] = dot_floats(sums[r][v], first, second, x[r].values + 2 * pair);
      // Without this the compiler keeps the inputs in registers for the next vector, and spills the sums.
      if (R > 2) asm volatile("" ::: "memory");
    }
#endif
  }
};

// Steps are those of 4-bit integers. Twice a value, plus kZero, is a small unsigned integer, so the products are theirs
// too. Every strip has a header, with a bfloat16 scale for each output and `Group` inputs. Two scales are a pair.
template <int Group>
struct E2m1 {
  static constexpr int kTileRows = kQuantizedTileRows;
  static constexpr int kScales = kStrip / Group;
  static constexpr int kHeaderBytes = kScales * kPanel * sizeof(Bfloat16);
  static constexpr int kStripBytes = Quantized<4>::kStripBytes;
  static constexpr int kInputStrips = 1;
  static constexpr int kWordCodes = Quantized<4>::kWordCodes;
  static constexpr int kStripSteps = Quantized<4>::kStripSteps;
  static constexpr float kUnit = 0.5, kZero = 12;
  // The inputs of one integer sum. These codes reach 24, and 16-bit sums hold only half a strip of them.
  static constexpr int kSpan = CodeDot<4>::kShortSums ? kStrip / 2 : Group;

  using Strip = Quantized<4>::Strip;
  using Input = ByteInputs<kSpan>;

  static FORERUN_INLINE void put(char* step, int lane, const uint8_t* codes) { Quantized<4>::put(step, lane, codes); }
  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) {
    input.round(x);
    for (float& sum : input.negated_sums) sum *= kZero;
  }

  template <int R>
  static FORERUN_INLINE void multiply(const char* header, Strip strip, const Input* x, Sums<R>& sums,
                                      Prefetcher& ahead) {
    if (kPlanar) strip.fetch_for<kStripSteps>(ahead);
    FORERUN_UNROLL
    for (int first = 0; first < kStrip; first += kSpan) {
      Ints dots[R][kPanelVectors] = {};
      FORERUN_UNROLL
      for (int input = first; input < first + kSpan; input += 4) {
        if (!kPlanar && input % kWordCodes == 0) strip.fetch_for<1>(ahead);
        Quantized<4>::add_four<R, e2m1_integers>(strip, input, x, dots);
      }
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats scale = scales(header, v, first / Group);
        FORERUN_UNROLL
        for (int r = 0; r < R; ++r) {
          Floats dot = convert<Floats>(CodeDot<4>::total(dots[r][v])) + x[r].negated_sums[first / kSpan];
          sums[r][v] = fma(dot, scale * x[r].scale, sums[r][v]);
        }
      }
    }
  }

 private:
  static FORERUN_INLINE Floats scales(const char* header, int vector, int group) {
    if (kScales == 2) return load_part(reinterpret_cast<const Bfloat16*>(header) + vector * kPair, group);
    return Floats(convert<Words>(load<Halves>(header + vector * sizeof(Halves))) << 16);
  }
};

template <class Visit>
void with_format(Format format, Visit visit) {
  if (format == Format::e4m3) return visit(E4m3{});
  if (format == Format::e2m1_16) return visit(E2m1<16>{});
  if (format == Format::e2m1_32) return visit(E2m1<32>{});
  with_table_format(format, visit);
}

}  // namespace
}  // namespace forerun
