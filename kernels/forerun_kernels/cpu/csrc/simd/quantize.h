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

// One group's columns, padded with zeros to whole strips.
struct Group {
  Floats* weights;
  float* importance;
  Index count;
};

constexpr float kLeastHalf = 0x1p-24f, kLargestHalf = 65504;

// A grid over `coverage` of the range from low to high, which includes 0.
Grid spanning(Floats low, Floats high, float top, float coverage) {
  Floats scale = max((high - low) * (coverage / top), splat(kLeastHalf));
  Floats zero = top / 2 - (high + low) * 0.5f / scale;
  return {scale, nearest(min(max(zero, Floats{}), splat(top))), top};
}

// Sets the scale to its weighted least-squares fit to the codes. Returns how much of the weights' energy that explains.
Floats refit(Grid& grid, const Group& group) {
  Floats cross{}, square{};
  for (Index i = 0; i < group.count; ++i) {
    Floats steps = grid.steps(group.weights[i]), weighted = steps * group.importance[i];
    cross = fma(weighted, group.weights[i], cross);
    square = fma(weighted, steps, square);
  }
  grid.scale = square > 0 ? cross / square : grid.scale;
  return cross * grid.scale;
}

// With 16 values, clipping the extremes often costs less than the coarser grid that would reach them.
Grid best_clipped(const Group& group, Floats low, Floats high, float top) {
  constexpr float kCoverages[] = {1.04f, 1.f, 0.96f, 0.92f, 0.88f, 0.83f};
  Grid best = spanning(low, high, top, 1);
  Floats most{};
  for (float coverage : kCoverages) {
    Grid grid = spanning(low, high, top, coverage);
    Floats explained = refit(grid, group);
    best.scale = explained > most ? grid.scale : best.scale;
    best.zero = explained > most ? grid.zero : best.zero;
    most = max(explained, most);
  }
  return best;
}

template <int Bits>
Grid choose_grid(const Group& group) {
  constexpr float kTop = Quantized<Bits>::kLargestCode;
  Floats low{}, high{}, damage{};  // NaN if a weight is not finite, so that no code hides it
  for (Index i = 0; i < group.count; ++i) {
    low = min(group.weights[i], low);
    high = max(group.weights[i], high);
    damage += group.weights[i] * 0.f;
  }
  Grid grid = Bits == 4 ? best_clipped(group, low, high, kTop) : spanning(low, high, kTop, 1);
  // A small scale is a subnormal float16. Rounded down, by up to half of kLeastHalf, it would clip the extremes.
  grid.scale = widen_half(narrow_half(min(grid.scale + kLeastHalf / 2, splat(kLargestHalf)) + damage));
  return grid;
}

// Leaves in the group what the codes miss.
template <int Bits>
void write_group(const Group& group, char* header, typename Quantized<Bits>::Strip strips, int vector) {
  using W = Quantized<Bits>;
  const Grid grid = choose_grid<Bits>(group);
  save(header + W::scales_start(vector), narrow_half(grid.scale));
  save(header + W::zeros_start(vector), convert<Vector<uint8_t>>(convert<Ints>(grid.zero)));
  for (int input = 0; input < group.count; input += W::kWordCodes) {
    Words word{};
    FORERUN_UNROLL
    for (int i = 0; i < W::kWordCodes; ++i) {
      Floats steps = grid.steps(group.weights[input + i]);
      group.weights[input + i] -= steps * grid.scale;
      word |= Words(convert<Ints>(steps + grid.zero)) << W::shift(i);
    }
    save(strips.at(input / W::kWordCodes, vector), word);
  }
}

template <class W>
void read_vector(const Panel<W>& source, int vector, Floats* weights) {
  for (Index strip = 0; strip < source.strips; ++strip) {
    const char* header = source.header(strip / source.group_strips);
    typename W::Strip steps = source.strip(strip);
    FORERUN_UNROLL
    for (int input = 0; input < kStrip; ++input) *weights++ = W::weights(header, steps, input, vector);
  }
}

// `left` holds, for each input, what no column has expressed yet.
template <int Bits>
void write_vector(Floats* left, const Columns& columns, const Matrix& matrix, Index index, int vector, Group group) {
  Panel<Quantized<Bits>> target(matrix, index);
  for (Index first = 0; first < matrix.inputs; first += matrix.group_size) {
    Index used = min(matrix.group_size, matrix.inputs - first);
    auto source = [&](Index i) -> Floats& { return left[columns.order ? columns.order[first + i] : first + i]; };
    group.count = round_up(used, kStrip);
    for (Index i = 0; i < group.count; ++i) {
      group.weights[i] = i < used ? source(i) : Floats{};
      group.importance[i] = i < used && columns.importance ? columns.importance[first + i] : 1;
    }
    write_group<Bits>(group, target.header(first / matrix.group_size), target.strip(first / kStrip), vector);
    for (Index i = 0; columns.order && i < used; ++i) source(i) = group.weights[i];
  }
}

void quantize(const Matrix& source, const Columns& columns, const Matrix& target, Threads& threads) {
  Index width = round_up(target.inputs, kStrip);  // which neither the source nor a group exceeds
  threads.reserve_own_scratch(width * (2 * sizeof(Floats) + sizeof(float)));
  auto write = target.format == Format::int8 ? write_vector<8> : write_vector<4>;
  with_table_format(source.format, [&]<class W>(W) {
    in_parallel(threads, source.panels, [&](Index panel, int thread) {
      auto* left = reinterpret_cast<Floats*>(threads.own_scratch(thread));
      Group group{left + width, reinterpret_cast<float*>(left + 2 * width), 0};
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        read_vector<W>({source, panel}, vector, left);
        write(left, columns, target, panel, vector, group);
      }
    });
  });
  memcpy(bias_of(target, 0), bias_of(source, 0), source.outputs * sizeof(float));
}

}  // namespace
}  // namespace forerun
