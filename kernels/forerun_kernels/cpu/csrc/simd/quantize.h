// Rounding a packed matrix to 8 or 4 bits. Each lane works on its own output.
#pragma once

#include "formats.h"

namespace forerun {
namespace {

// The values `(code - zero) * scale`, for codes from 0 to `top`.
struct Grid {
  Floats scale, zero;
  float top;

  // The nearest value's `code - zero`.
  FORERUN_INLINE Floats steps(Floats weights) const {
    return nearest(min(max(weights * (1 / scale), -zero), top - zero));
  }
};

constexpr float kLeastHalf = 0x1p-24f, kLargestHalf = 65504;

// A grid over `coverage` of the range from low to high, which includes 0.
Grid spanning(Floats low, Floats high, float top, float coverage) {
  Floats scale = max((high - low) * (coverage / top), splat(kLeastHalf));
  Floats zero = top / 2 - (high + low) * 0.5f / scale;
  return {scale, nearest(min(max(zero, Floats{}), splat(top))), top};
}

// Sets the scale to its least-squares fit to the weights' codes. Returns how much of their energy that explains.
Floats refit(Grid& grid, const Floats* weights, Index count) {
  Floats cross{}, square{};
  for (Index i = 0; i < count; ++i) {
    Floats steps = grid.steps(weights[i]);
    cross = fma(steps, weights[i], cross);
    square = fma(steps, steps, square);
  }
  grid.scale = square > 0 ? cross / square : grid.scale;
  return cross * grid.scale;
}

// With 16 values, clipping the extremes often costs less than the coarser grid that would reach them.
Grid best_clipped(const Floats* weights, Index count, Floats low, Floats high, float top) {
  constexpr float kCoverages[] = {1.04f, 1.f, 0.96f, 0.92f, 0.88f, 0.83f};
  Grid best = spanning(low, high, top, 1);
  Floats most{};
  for (float coverage : kCoverages) {
    Grid grid = spanning(low, high, top, coverage);
    Floats explained = refit(grid, weights, count);
    best.scale = explained > most ? grid.scale : best.scale;
    best.zero = explained > most ? grid.zero : best.zero;
    most = max(explained, most);
  }
  return best;
}

template <int Bits>
Grid choose_grid(const Floats* weights, Index count) {
  constexpr float kTop = Quantized<Bits>::kLargestCode;
  Floats low{}, high{};
  for (Index i = 0; i < count; ++i) {
    low = min(weights[i], low);
    high = max(weights[i], high);
  }
  Grid grid = Bits == 4 ? best_clipped(weights, count, low, high, kTop) : spanning(low, high, kTop, 1);
  // A small scale is a subnormal float16. Rounded down, by up to half of kLeastHalf, it would clip the extremes.
  grid.scale = widen_half(narrow_half(min(grid.scale + kLeastHalf / 2, splat(kLargestHalf))));
  return grid;
}

template <int Bits>
void write_group(const Floats* weights, Index count, char* header, typename Quantized<Bits>::Strip strips, int vector) {
  using W = Quantized<Bits>;
  const Grid grid = choose_grid<Bits>(weights, count);
  save(header + W::scales_start(vector), narrow_half(grid.scale));
  save(header + W::zeros_start(vector), convert<Vector<uint8_t>>(convert<Ints>(grid.zero)));
  for (int input = 0; input < count; input += W::kWordCodes) {
    Words word{};
    FORERUN_UNROLL
    for (int i = 0; i < W::kWordCodes; ++i) {
      word |= Words(convert<Ints>(grid.steps(weights[input + i]) + grid.zero)) << W::shift(i);
    }
    save(strips.at(input / W::kWordCodes, vector), word);
  }
}

template <class W, int Bits>
void quantize_panel(const Panel<W>& source, const Panel<Quantized<Bits>>& target, Floats* weights) {
  for (Index group = 0; group < target.groups(); ++group) {
    Index first = group * target.group_strips;
    Index strips = min(target.group_strips, target.strips - first);
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      for (Index strip = 0; strip < strips; ++strip) {
        const char* header = source.header((first + strip) / source.group_strips);
        typename W::Strip steps = source.strip(first + strip);
        FORERUN_UNROLL
        for (int input = 0; input < kStrip; ++input)
          weights[strip * kStrip + input] = W::weights(header, steps, input, vector);
      }
      write_group<Bits>(weights, strips * kStrip, target.header(group), target.strip(first), vector);
    }
  }
}

void quantize(const Matrix& source, const Matrix& target, Threads& threads) {
  threads.reserve_own_scratch(round_up(source.inputs, kStrip) * sizeof(Floats));
  with_dense_format(source.format, [&]<class W>(W) {
    in_parallel(threads, source.panels, [&](Index panel, int thread) {
      auto* weights = reinterpret_cast<Floats*>(threads.own_scratch(thread));
      if (target.format == Format::int8) return quantize_panel<W, 8>({source, panel}, {target, panel}, weights);
      quantize_panel<W, 4>({source, panel}, {target, panel}, weights);
    });
  });
  memcpy(bias_of(target, 0), bias_of(source, 0), source.outputs * sizeof(float));
}

}  // namespace
}  // namespace forerun
