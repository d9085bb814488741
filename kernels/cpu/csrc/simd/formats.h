// The layout of each weight format, and how it multiplies one strip.
//
// A panel is kPanel adjacent outputs, one to a lane. It is cut along the inputs into strips of kStrip, padded with
// zeros. A group of strips follows a header, which holds a quantized format's scales and zero points.
#pragma once

#include "elements.h"
#include "tiling.h"

namespace forerun {
namespace {

constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kStrip = 32;
constexpr int kStripVectors = kStrip / kLanes;

template <int R>
using Sums = Floats[R][kPanelVectors];

// A strip is [kStrip / 2][kPanelVectors] pairs, whose parts are two consecutive inputs.
template <class T>
struct Dense {
  static constexpr int kTileRows = kDenseTileRows;
  static constexpr int kHeaderBytes = 0;
  static constexpr int kStripBytes = kStrip * kPanel * sizeof(T);
  static constexpr int kStepBytes = 2 * kPanel * sizeof(T);

  struct Input {
    float values[kStrip];
  };

  static constexpr Index pair_start(int input, int vector) { return (input / 2 * kPanelVectors + vector) * kPair; }

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) { memcpy(&input, x, sizeof x); }

  static FORERUN_INLINE Floats weights(const char*, const char* strip, int input, int vector) {
    return load_part(reinterpret_cast<const T*>(strip) + pair_start(input, vector), input % 2);
  }

  template <int R>
  static FORERUN_INLINE void multiply(const char*, const char* strip, const Input* x, Sums<R>& sums,
                                      Prefetcher& ahead) {
    _Pragma("GCC unroll 1")
    for (int input = 0; input < kStrip; input += 2, strip += kStepBytes) {
      ahead.after_reading<kStepBytes>();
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
  static FORERUN_INLINE void multiply(const char*, const char* strip, const Input* x, Sums<R>& sums,
                                      Prefetcher& ahead) {
    _Pragma("GCC unroll 2")
    for (int pair = 0; pair < kStrip / 2; ++pair, strip += kStepBytes) {
      ahead.after_reading<kStepBytes>();
      Words column[kPanelVectors];
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) column[v] = load<Words>(strip + v * sizeof(Words));
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) {
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = dot_pairs(sums[r][v], column[v], x[r].pairs[pair]);
      }
    }
  }
};
#else
using DenseBfloat16 = Dense<Bfloat16>;
#endif

// A header is kPanel float16 scales and then kPanel zero points. A strip is [steps][kPanelVectors] vectors of words.
// A word's bytes are four consecutive inputs; at 4 bits, their upper halves are the next four.
template <int Bits>
struct Quantized {
  static constexpr int kTileRows = kQuantizedTileRows;
  static constexpr int kHeaderBytes = 3 * kPanel;
  static constexpr int kStripBytes = kStrip * kPanel * Bits / 8;
  static constexpr int kStepBytes = kPanel * sizeof(uint32_t);
  static constexpr int kWordCodes = 32 / Bits;
  static constexpr uint32_t kLargestCode = (1 << Bits) - 1;

  // Each strip of inputs has its own scale, so that an outlier coarsens only 31 neighbours.
  struct Input {
    int8_t values[kStrip];
    float scale, negated_sum;
  };

  static constexpr Index scales_start(int vector) { return vector * sizeof(Halves); }
  static constexpr Index zeros_start(int vector) { return 2 * kPanel + vector * kLanes; }
  static constexpr Index word_start(int input, int vector) {
    return input / kWordCodes * kStepBytes + vector * sizeof(Words);
  }
  static constexpr int shift(int input) { return input % 4 * 8 + input % kWordCodes / 4 * 4; }

  static FORERUN_INLINE Floats scales(const char* header, int vector) {
    return widen_half(load<Halves>(header + scales_start(vector)));
  }

  static FORERUN_INLINE Floats zeros(const char* header, int vector) {
    return widen_bytes(reinterpret_cast<const uint8_t*>(header) + zeros_start(vector));
  }

  static FORERUN_INLINE void prepare(const Floats (&x)[kStripVectors], Input& input) {
    Floats sizes{}, sum{};
    for (Floats part : x) sizes = max(magnitude(part), sizes);
    float largest = max(max_of(sizes), 1e-30f);
    for (int v = 0; v < kStripVectors; ++v) {
      Floats rounded = nearest(x[v] * (127 / largest));
      save(input.values + v * kLanes, convert<Vector<int8_t>>(convert<Ints>(rounded)));
      sum += rounded;
    }
    input.scale = largest / 127;
    input.negated_sum = -sum_of(sum);
  }

  static FORERUN_INLINE Floats weights(const char* header, const char* strip, int input, int vector) {
    Words codes = load<Words>(strip + word_start(input, vector)) >> shift(input) & kLargestCode;
    return (convert<Floats>(Ints(codes)) - zeros(header, vector)) * scales(header, vector);
  }

  template <int R>
  static FORERUN_INLINE void multiply(const char* header, const char* strip, const Input* x, Sums<R>& sums,
                                      Prefetcher& ahead) {
    Ints dots[R][kPanelVectors] = {};
    FORERUN_UNROLL
    for (int input = 0; input < kStrip; input += 4) {
      if (input % kWordCodes == 0) ahead.after_reading<kStepBytes>();
      add_four<R>(strip, input, x, dots);
    }
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats scale = scales(header, v), zero = zeros(header, v) - float(CodeDot<Bits>::kOffset);
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) {
        // Whole numbers below 2^24, so this is exact.
        Floats dot = fma(zero, splat(x[r].negated_sum), convert<Floats>(CodeDot<Bits>::total(dots[r][v])));
        sums[r][v] = fma(dot, scale * x[r].scale, sums[r][v]);
      }
    }
  }

 private:
  template <int R>
  static FORERUN_INLINE void add_four(const char* strip, int input, const Input* x, Ints (&dots)[R][kPanelVectors]) {
    Words codes[kPanelVectors];
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      codes[v] = load<Words>(strip + word_start(input, v)) >> shift(input) & kLargestCode * 0x01010101;
    }
    FORERUN_UNROLL
    for (int r = 0; r < R; ++r) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        dots[r][v] = CodeDot<Bits>::add(dots[r][v], codes[v], load<uint32_t>(x[r].values + input));
      }
    }
  }
};

template <class Visit>
void with_format(Format format, Visit visit) {
  switch (format) {
    case Format::bfloat16: return visit(DenseBfloat16{});
    case Format::float16: return visit(Dense<Float16>{});
    case Format::float32: return visit(Dense<float>{});
    case Format::int8: return visit(Quantized<8>{});
    case Format::int4: return visit(Quantized<4>{});
  }
}

// Where things lie in one panel of a matrix of format W.
template <class W>
struct Panel {
  char* data;
  Index strips, group_strips;

  Panel(const Matrix& matrix, Index panel)
      : data(matrix.data + panel * matrix.panel_bytes),
        strips(ceil_div(matrix.inputs, kStrip)),
        group_strips(matrix.group_size / kStrip) {}

  Index groups() const { return ceil_div(strips, group_strips); }
  Index group_bytes() const { return W::kHeaderBytes + group_strips * W::kStripBytes; }
  char* header(Index group) const { return data + group * group_bytes(); }
  char* strip(Index index) const {
    return data + (index / group_strips + 1) * W::kHeaderBytes + index * W::kStripBytes;
  }
};

float* bias_of(const Matrix& matrix, Index panel) {
  return reinterpret_cast<float*>(matrix.data + matrix.panels * matrix.panel_bytes) + panel * kPanel;
}

}  // namespace
}  // namespace forerun
