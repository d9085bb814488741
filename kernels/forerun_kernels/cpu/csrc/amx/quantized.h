// Products with weights of 8 or 4 bits.
//
// A span is the inputs whose products are summed as integers, before vectors scale that sum and add it to the row's.
// Integer sums are exact, so a few rows can take VNNI and many rows tiles, with the same bits.
#pragma once

#include "../simd/linear.h"
#include "blocks.h"

namespace forerun {
namespace {

// Scaling a span's sums takes longer than its products, so spans are two strips where the weights' groups allow it.
// To make up for the shared scale, an input has 9 bits, as two bytes that add up to it and go to the same sum. A span's
// squared steps then add up to at most half of those of 8 bits with a scale for each strip.
struct SplitInputs {
  static constexpr int kSpan = 2 * kStrip;

  int8_t values[2 * kSpan];
  float scale, negated_sums[1];

  FORERUN_INLINE void round(const Floats (&x)[kSpan / kLanes]) {
    Floats sizes{}, sum{};
    for (Floats part : x) sizes = max(magnitude(part), sizes);
    float largest = max(max_of(sizes), 1e-30f);
    for (int v = 0; v < kSpan / kLanes; ++v) {
      Floats rounded = nearest(x[v] * (254 / largest));
      Ints whole = convert<Ints>(rounded), half = whole >> 1;
      save(values + v * kLanes, convert<Vector<int8_t>>(half));
      save(values + kSpan + v * kLanes, convert<Vector<int8_t>>(whole - half));
      sum += rounded;
    }
    negated_sums[0] = -sum_of(sum);
    scale = largest / 254;
  }
};

// The layout of Quantized<Bits>, in spans of `Strips`. Each input is the sum of as many bytes, its terms.
template <int Bits, class Rounded, int Strips>
struct TiledCodes : Quantized<Bits> {
  static constexpr int kBits = Bits;
  static constexpr int kInputStrips = Strips, kTerms = Strips;
  static constexpr int kSpan = Strips * kStrip;
  static constexpr int kSpanBytes = Strips * Quantized<Bits>::kStripBytes;
  // Up to here, VNNI is done sooner than a tile is filled and stored.
  static constexpr int kVectorRows = kQuantizedTileRows < 4 ? kQuantizedTileRows : 4;

  using Input = Rounded;

  static FORERUN_INLINE void prepare(const Floats (&x)[kSpan / kLanes], Input& input) { input.round(x); }

  // A word of four codes for each output.
  static FORERUN_INLINE Words codes(const char* span, int input, int vector) {
    using Q = Quantized<Bits>;
    Words words = load<Words>(span + input / Q::kWordCodes * kPanelRowBytes + vector * sizeof(Words));
    return words >> Q::shift(input) & Q::kLargestCode * 0x01010101;
  }
};

// Walks through a panel's spans. The last may lack its second strip.
template <class W>
struct Span {
  const char *header, *data;
  Index strips_left, left_in_group, group_strips;

  explicit Span(const Panel<W>& panel)
      : header(panel.data),
        data(header + W::kHeaderBytes),
        strips_left(panel.strips),
        left_in_group(panel.group_strips),
        group_strips(panel.group_strips) {}

  FORERUN_INLINE int inputs() const { return W::kInputStrips == 1 || strips_left > 1 ? W::kSpan : kStrip; }

  FORERUN_INLINE void advance() {
    if ((strips_left -= W::kInputStrips) <= 0) return;
    data += W::kSpanBytes;
    if ((left_in_group -= W::kInputStrips) > 0) return;
    header = data;
    data += W::kHeaderBytes;
    left_in_group = group_strips;
  }
};

// The one place where a span's integer sums are rounded.
template <class W>
class SpanScales {
 public:
  FORERUN_INLINE explicit SpanScales(const char* header)
      : scales_{W::scales(header, 0), W::scales(header, 1)}, zeros_{W::zeros(header, 0), W::zeros(header, 1)} {}

  FORERUN_INLINE void add(const Ints (&dots)[kPanelVectors], const typename W::Input& x,
                          Floats (&sums)[kPanelVectors]) const {
    const Floats negated_sum = splat(x.negated_sums[0]), scale = splat(x.scale);
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      // The inner result is a whole number below 2^24, and so is exact.
      sums[v] = fma(fma(zeros_[v], negated_sum, convert<Floats>(dots[v])), scales_[v] * scale, sums[v]);
    }
  }

 private:
  Floats scales_[kPanelVectors], zeros_[kPanelVectors];
};

template <class W, int R>
__attribute__((noinline)) void multiply_on_vectors(const Panel<W>& panel, const typename W::Input* x,
                                                   Floats (*saved)[kPanelVectors], Crossing crossing) {
  Sums<R> sums = {};
  for (Span<W> span(panel); span.strips_left > 0; span.advance(), x += R) {
    // A chain for each term, or one row would wait on its products.
    Ints dots[W::kTerms][R][kPanelVectors] = {};
    const int count = span.inputs();
    _Pragma("GCC unroll 1")
    for (int first = 0; first < count; first += kStrip) {
      const char* strip = span.data + first / kStrip * W::kStripBytes;
      prefetch<W::kStripBytes + W::kHeaderBytes>(uintptr_t(crossing.at(strip, kPrefetchBytes)));
      FORERUN_UNROLL
      for (int input = 0; input < kStrip; input += 4) {
        const Words codes[] = {W::codes(strip, input, 0), W::codes(strip, input, 1)};
        FORERUN_UNROLL
        for (int i = 0; i < W::kTerms * R; ++i) {
          uint32_t four = load<uint32_t>(x[i % R].values + i / R * W::kSpan + first + input);
          FORERUN_UNROLL
          for (int v = 0; v < kPanelVectors; ++v)
            dots[i / R][i % R][v] = CodeDot<W::kBits>::add(dots[i / R][i % R][v], codes[v], four);
        }
      }
    }
    const SpanScales<W> scales(span.header);
    FORERUN_UNROLL
    for (int r = 0; r < R; ++r) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors && W::kTerms == 2; ++v) dots[0][r][v] += dots[W::kTerms - 1][r][v];
      scales.add(dots[0][r], x[r], sums[r]);
    }
  }
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) saved[r][v] = sums[r][v];
  }
}

// A step is one span of one tile of rows. While the tile unit multiplies a step, the step before it is stored, and
// vectors scale the one before that, so none waits for a result that is under way.
template <class W>
class TilePipeline {
 public:
  using Input = typename W::Input;

  // The tile's rows from `begin` to `end` are its own.
  struct Step {
    const char* header;
    const Input* inputs;
    Floats (*sums)[kPanelVectors];
    Index begin, end;
  };

  // The weights are in their tiles already. A step with no header only moves the others on.
  FORERUN_INLINE void push(const Step& step) {
    odd_ ? advance<1>(step) : advance<0>(step);
    odd_ = !odd_;
  }

  void drain() {
    for (int i = 0; i < 2; ++i) push({});
  }

 private:
  template <int Pair, int Term>
  static FORERUN_INLINE void add_term(const Input* inputs) {
    constexpr int kTile = kInputTile + (Pair + Term) % 2;
    load_tile<kTile>(inputs->values + Term * W::kSpan, sizeof *inputs);
    dot_byte_tiles<2 * Pair, kTile, kWeightTile>();
    dot_byte_tiles<2 * Pair + 1, kTile, kWeightTile + 1>();
  }

  template <int Pair>
  FORERUN_INLINE void advance(const Step& step) {
    if (step.header) {
      SumTiles<Pair>::zero();
      add_term<Pair, 0>(step.inputs);
      if constexpr (W::kTerms == 2) add_term<Pair, 1>(step.inputs);
    }
    if (const Step due = steps_[Pair]; due.header) {
      const SpanScales<W> scales(due.header);
      for (Index r = due.begin; r < due.end; ++r) scales.add(dots_[Pair][r], due.inputs[r], due.sums[r]);
    }
    steps_[Pair] = step;
    SumTiles<1 - Pair>::store(dots_[1 - Pair]);
  }

  Ints dots_[2][kTileHeight][kPanelVectors];
  Step steps_[2] = {};
  bool odd_ = false;
};

// Where a span lies as bytes. Past a short one the buffer holds anything, which meets inputs of zero.
template <class W>
FORERUN_INLINE const char* as_bytes(const Span<W>& span, Words (&buffer)[W::kSpan / 4][kPanelVectors]) {
  if (W::kBits == 8 && span.inputs() == W::kSpan) return span.data;
  for (int first = 0; first < span.inputs(); first += kStrip) {
    const char* strip = span.data + first / kStrip * W::kStripBytes;
    FORERUN_UNROLL
    for (int input = 0; input < kStrip; input += 4) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) buffer[(first + input) / 4][v] = W::codes(strip, input, v);
    }
  }
  return reinterpret_cast<const char*>(buffer);
}

// A span's weights stay in their tiles while all the rows pass by.
template <class W>
void multiply_on_tiles(const Panel<W>& panel, const typename W::Input* inputs, Index rows,
                       Floats (*sums)[kPanelVectors], Crossing crossing) {
  const RowTiles tiles(rows);
  configure_tiles(tiles.height, W::kSpan);
  memset(sums, 0, rows * sizeof *sums);
  const Index share = round_up(ceil_div(W::kSpanBytes + W::kHeaderBytes, tiles.count), kLineBytes);
  TilePipeline<W> pipeline;
  // A tile cannot be loaded from stores that are under way, so each span is unpacked one turn early.
  Words buffers[2][W::kSpan / 4][kPanelVectors];
  Span<W> next(panel);
  const char* weights = as_bytes(next, buffers[0]);
  for (Index turn = 1; next.strips_left > 0; ++turn, inputs += rows) {
    const Span<W> span = next;
    load_tile<kWeightTile>(weights, kPanelRowBytes);
    load_tile<kWeightTile + 1>(weights + kTileRowBytes, kPanelRowBytes);
    next.advance();
    if (next.strips_left > 0) weights = as_bytes(next, buffers[turn % 2]);
    for (Index tile = 0; tile < tiles.count; ++tile) {
      Index row = tiles.begin(tile);
      pipeline.push({span.header, inputs + row, sums + row, tile * tiles.height - row, tiles.height});
      prefetch_far(crossing.at(span.data, kPrefetchBytes + tile * share), share);
    }
  }
  pipeline.drain();
}

template <class W>
requires(W::kTerms > 0) void multiply_panel(const Panel<W>& panel, const typename W::Input* inputs, Index rows,
                                            Floats (*sums)[kPanelVectors], Crossing crossing = {}) {
  if (rows > W::kVectorRows) return multiply_on_tiles(panel, inputs, rows, sums, crossing);
  with_constant<W::kVectorRows>(rows, [&]<int R> { multiply_on_vectors<W, R>(panel, inputs, sums, crossing); });
}

}  // namespace
}  // namespace forerun
