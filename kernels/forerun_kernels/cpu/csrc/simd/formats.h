// The layout of each weight format, and how it multiplies one strip.
#pragma once

#include "byte_inputs.h"
#include "elements.h"
#include "panel.h"

#ifdef FORERUN_FIXED_POINT
#include "fixed.h"
#endif

namespace forerun {
namespace {

// A step is a pair for each vector, whose parts are two consecutive inputs.
template <class T>
struct Dense {
  static constexpr int kTileRows = kDenseTileRows;
  static constexpr int kHeaderBytes = 0;
  static constexpr int kStripBytes = kStrip * kPanel * sizeof(T);
  static constexpr int kInputStrips = 1;
  static constexpr int kStripSteps = kStrip / 2;

  using Strip = Steps<kPair * sizeof(T)>;

  struct Input {
    float values[kStrip];
  };

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) { memcpy(&input, x, sizeof x); }

  static FORERUN_INLINE Floats weights(const char*, Strip strip, int input, int vector) {
    return load_part(reinterpret_cast<const T*>(strip.at(input / 2, vector)), input % 2);
  }

  template <int R>
  static FORERUN_INLINE void multiply(const char*, Strip strip, const Input* x, Sums<R>& sums, Prefetcher& ahead) {
    _Pragma("GCC unroll 1")
    for (int input = 0; input < kStrip; input += 2, strip.skip(1)) {
      strip.template fetch_for<1>(ahead);
      FORERUN_UNROLL
      for (int part = 0; part < 2; ++part) {
        Floats column[kPanelVectors];
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) column[v] = weights(nullptr, strip, part, v);
        FORERUN_UNROLL
        for (int r = 0; r < R; ++r) {
          FORERUN_UNROLL
          for (int v = 0; v < kPanelVectors; ++v)
            sums[r][v] = fma(column[v], splat(x[r].values[input + part]), sums[r][v]);
        }
        // Without this the compiler holds both parts in registers at once, and spills the sums.
        asm volatile("" ::: "memory");
      }
    }
  }
};

#ifdef __AVX512BF16__
// The processor multiplies a whole pair at once, by inputs rounded to bfloat16.
struct DenseBfloat16 : Dense<Bfloat16> {
  struct Input {
    uint32_t pairs[kStrip / 2];
  };

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) {
    save(&input, narrow_pairs(x[0], x[1]));
  }

  template <int R>
  static FORERUN_INLINE void multiply(const char*, Strip strip, const Input* x, Sums<R>& sums, Prefetcher& ahead) {
    _Pragma("GCC unroll 1")
    for (int pair = 0; pair < kStrip / 2; ++pair, strip.skip(1)) {
      strip.fetch_for<1>(ahead);
      Words column[kPanelVectors];
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) column[v] = load<Words>(strip.at(0, v));
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) {
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = dot_pairs(sums[r][v], column[v], x[r].pairs[pair]);
      }
    }
  }
};
#elif defined(FORERUN_FIXED_POINT)
using DenseBfloat16 = Fixed;
#else
using DenseBfloat16 = Dense<Bfloat16>;
#endif

FORERUN_INLINE Words unchanged(Words codes) { return codes; }

// A header is kPanel float16 scales and then kPanel zero points. A step is a word for each output.
// A word's bytes are four consecutive inputs; at 4 bits, their upper halves are the next four.
template <int Bits>
struct Quantized {
  static constexpr int kTileRows = kQuantizedTileRows;
  static constexpr int kHeaderBytes = 3 * kPanel;
  static constexpr int kStripBytes = kStrip * kPanel * Bits / 8;
  static constexpr int kInputStrips = 1;
  static constexpr int kWordCodes = 32 / Bits;
  static constexpr int kStripSteps = kStrip / kWordCodes;
  static constexpr uint32_t kLargestCode = (1 << Bits) - 1;

  using Strip = Steps<sizeof(Words)>;
  using Input = ByteInputs<kStrip>;

  static constexpr Index scales_start(int vector) { return vector * sizeof(Halves); }
  static constexpr Index zeros_start(int vector) { return 2 * kPanel + vector * kLanes; }
  static constexpr int shift(int input) { return input % 4 * 8 + input % kWordCodes / 4 * 4; }

  static FORERUN_INLINE void put(char* step, int lane, const uint8_t* codes) {
    uint32_t word = load<uint32_t>(codes);
    save(step + lane * sizeof word, Bits == 8 ? word : word | load<uint32_t>(codes + 4) << 4);
  }

  static FORERUN_INLINE Floats scales(const char* header, int vector) {
    return widen_half(load<Halves>(header + scales_start(vector)));
  }

  static FORERUN_INLINE Floats zeros(const char* header, int vector) {
    return widen_bytes(reinterpret_cast<const uint8_t*>(header) + zeros_start(vector));
  }

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) { input.round(x); }

  static FORERUN_INLINE Floats weights(const char* header, Strip strip, int input, int vector) {
    Words codes = load<Words>(strip.at(input / kWordCodes, vector)) >> shift(input) & kLargestCode;
    return (convert<Floats>(Ints(codes)) - zeros(header, vector)) * scales(header, vector);
  }

  template <int R>
  static FORERUN_INLINE void multiply(const char* header, Strip strip, const Input* x, Sums<R>& sums,
                                      Prefetcher& ahead) {
    Ints dots[R][kPanelVectors] = {};
    FORERUN_UNROLL
    for (int input = 0; input < kStrip; input += 4) {
      if (input % (kFetchedSteps * kWordCodes) == 0) strip.fetch_for<kFetchedSteps>(ahead);
      add_four<R>(strip, input, x, dots);
    }
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats scale = scales(header, v), zero = zeros(header, v) - float(CodeDot<Bits>::kOffset);
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) {
        // Whole numbers below 2^24, so this is exact.
        Floats dot = fma(zero, splat(x[r].negated_sums[0]), convert<Floats>(CodeDot<Bits>::total(dots[r][v])));
        sums[r][v] = fma(dot, scale * x[r].scale, sums[r][v]);
      }
    }
  }

  // `Decode` turns each byte's code into the integer that is multiplied.
  template <int R, Words (*Decode)(Words) = unchanged, class Bytes>
  static FORERUN_INLINE void add_four(Strip strip, int input, const Bytes* x, Ints (&dots)[R][kPanelVectors]) {
    Words codes[kPanelVectors];
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      codes[v] = Decode(load<Words>(strip.at(input / kWordCodes, v)) >> shift(input) & kLargestCode * 0x01010101);
    }
    FORERUN_UNROLL
    for (int r = 0; r < R; ++r) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        dots[r][v] = CodeDot<Bits>::add(dots[r][v], codes[v], load<uint32_t>(x[r].values + input));
      }
    }
  }

 private:
  static constexpr int kFetchedSteps = kPlanar ? 4 : 1;
};

template <class Visit>
void with_dense_format(Format format, Visit visit) {
  if (format == Format::bfloat16) return visit(DenseBfloat16{});
  if (format == Format::float16) return visit(Dense<Float16>{});
  visit(Dense<float>{});
}

// The formats whose rows can be read back.
template <class Visit>
void with_table_format(Format format, Visit visit) {
  if (format == Format::int8) return visit(Quantized<8>{});
  if (format == Format::int4) return visit(Quantized<4>{});
  with_dense_format(format, visit);
}

}  // namespace
}  // namespace forerun
