// Getting weights into panels, and rows out of them. A new matrix's memory is all zeros.
#pragma once

#include "minifloats.h"

namespace forerun {
namespace {

Matrix lay_out(Format format, Index outputs, Index inputs, Index group_size) {
  Matrix matrix{format, outputs, inputs, group_size, ceil_div(outputs, kPanel), 0, kPlanes, 0, 0, nullptr};
  with_format(format, [&]<class W>(W) {
    if (group_size == 0) matrix.group_size = W::kInputStrips * kStrip;
    Index weight_bytes = ceil_div(inputs, kStrip) * W::kStripBytes;
    matrix.panel_bytes = ceil_div(inputs, matrix.group_size) * W::kHeaderBytes + weight_bytes;
    matrix.plane_bytes = matrix.panels * (kPlanar ? weight_bytes / kPlanes : matrix.panel_bytes);
  });
  matrix.bytes = matrix.panels * (matrix.panel_bytes + (1 + has_row_scales(format)) * kPanel * sizeof(float));
  return matrix;
}

// Calls copy(strip, the output's place in the panel, its first element in row-major weights, elements).
template <class W, class Copy>
void for_each_run(const Matrix& matrix, Index index, Copy copy) {
  Panel<W> panel(matrix, index);
  int width = min<Index>(kPanel, matrix.outputs - index * kPanel);
  for (Index strip = 0; strip < panel.strips; ++strip) {
    typename W::Strip target = panel.strip(strip);
    int count = min<Index>(kStrip, matrix.inputs - strip * kStrip);
    for (int column = 0; column < width; ++column) {
      Index start = (index * kPanel + column) * matrix.inputs + strip * kStrip;
      // A constant count lets the compiler unroll the copy.
      count == kStrip ? copy(target, column, start, kStrip) : copy(target, column, start, count);
    }
  }
}

template <class T>
void pack_panel(Dense<T>, const Unpacked& source, const Matrix& matrix, Index index) {
  for_each_run<Dense<T>>(matrix, index, [&](auto strip, int column, Index start, int count) {
    const T* weights = static_cast<const T*>(source.weights) + start;
    // Where a pair's parts are interleaved, two inputs move as one word.
    int whole = pair_offset<T>(0, 1) == 1 ? count / 2 * 2 : 0;
    FORERUN_UNROLL
    for (int input = 0; input < whole; input += 2) {
      save(strip.at(input / 2, column / kLanes) + column % kLanes * sizeof(uint32_t), load<uint32_t>(weights + input));
    }
    FORERUN_UNROLL
    for (int input = whole; input < count; ++input) {
      T* pair = reinterpret_cast<T*>(strip.at(input / 2, column / kLanes));
      pair[pair_offset<T>(column % kLanes, input % 2)] = weights[input];
    }
  });
}

#ifdef FORERUN_FIXED_POINT
void pack_panel(Fixed, const Unpacked& source, const Matrix& matrix, Index index) {
  Panel<Fixed> panel(matrix, index);
  for (Index group = 0; group < panel.groups(); ++group) {
    Index first = group * Fixed::kGroup, count = min<Index>(Fixed::kGroup, matrix.inputs - first);
    Fixed::Strip target = panel.strip(group * Fixed::kInputStrips);
    for (int column = 0; column < min<Index>(kPanel, matrix.outputs - index * kPanel); ++column) {
      auto* row = static_cast<const Bfloat16*>(source.weights) + (index * kPanel + column) * matrix.inputs + first;
      Fixed::Group weights;
      for (int i = 0; i < Fixed::kGroup; i += kLanes) {
        weights[i / kLanes] = Floats(convert<Words>(load<Halves>(row + i, count - i)) << 16);
      }
      int16_t values[Fixed::kGroup];
      save(panel.header(group) + column, Fixed::encode(weights, values));
      char* word = target.at(0, column / kLanes) + column % kLanes * sizeof(uint32_t);
      for (Index i = 0; i < count; i += 2, word += target.kStride) save(word, load<uint32_t>(values + i));
    }
  }
}
#endif

// For a format with a word of codes in each step: W::put places the W::kWordCodes codes of one output.
template <class W>
void pack_codes(const Unpacked& source, const Matrix& matrix, Index index) {
  for_each_run<W>(matrix, index, [&](auto strip, int column, Index start, int count) {
    uint8_t codes[kStrip] = {};
    memcpy(codes, static_cast<const uint8_t*>(source.weights) + start, count);
    FORERUN_UNROLL
    for (int step = 0; step < W::kStripSteps; ++step) {
      W::put(strip.at(step, column / kLanes), column % kLanes, codes + step * W::kWordCodes);
    }
  });
}

template <int Bits>
void pack_panel(Quantized<Bits>, const Unpacked& source, const Matrix& matrix, Index index) {
  using W = Quantized<Bits>;
  pack_codes<W>(source, matrix, index);
  Panel<W> panel(matrix, index);
  for (Index column = 0; column < min<Index>(kPanel, matrix.outputs - index * kPanel); ++column) {
    for (Index group = 0, at = (index * kPanel + column) * panel.groups(); group < panel.groups(); ++group, ++at) {
      save(panel.header(group) + W::scales_start(0) + column * sizeof(uint16_t),
           static_cast<const uint16_t*>(source.scales)[at]);
      save(panel.header(group) + W::zeros_start(0) + column, source.zeros[at]);
    }
  }
}

// A header has `PerHeader` adjacent scales for each output.
template <class W, class Scale, int PerHeader>
void pack_minifloats(const Unpacked& source, const Matrix& matrix, Index index) {
  pack_codes<W>(source, matrix, index);
  Panel<W> panel(matrix, index);
  Index count = ceil_div(matrix.inputs, matrix.group_size / PerHeader);
  for (Index column = 0, output = index * kPanel; column < kPanel && output < matrix.outputs; ++column, ++output) {
    const Scale* scales = static_cast<const Scale*>(source.scales) + output * count;
    for (Index i = 0; i < count; ++i) {
      save(panel.header(i / PerHeader) + (column * PerHeader + i % PerHeader) * sizeof(Scale), scales[i]);
    }
    row_scales_of(matrix, index)[column] = source.row_scales[output] * W::kUnit;
  }
}

void pack_panel(E4m3, const Unpacked& source, const Matrix& matrix, Index index) {
  pack_minifloats<E4m3, float, 1>(source, matrix, index);
}

template <int Group>
void pack_panel(E2m1<Group>, const Unpacked& source, const Matrix& matrix, Index index) {
  pack_minifloats<E2m1<Group>, Bfloat16, E2m1<Group>::kScales>(source, matrix, index);
}

void pack(const Unpacked& source, const Matrix& matrix, Threads& threads) {
  with_format(matrix.format, [&](auto format) {
    in_parallel(threads, matrix.panels, [&](Index panel, int) { pack_panel(format, source, matrix, panel); });
  });
  if (source.bias) memcpy(bias_of(matrix, 0), source.bias, matrix.outputs * sizeof(float));
}

template <class W>
void unpack_row(const Matrix& table, Index row, float* out) {
  Panel<W> panel(table, row / kPanel);
  int vector = row % kPanel / kLanes, lane = row % kLanes;
  for (Index strip = 0; strip < panel.strips; ++strip, out += kStrip) {
    const char* header = panel.header(strip / panel.group_strips);
    typename W::Strip weights = panel.strip(strip);
    int count = min<Index>(kStrip, table.inputs - strip * kStrip);
    for (int input = 0; input < count; ++input) out[input] = W::weights(header, weights, input, vector)[lane];
  }
}

void embed(const Embed& op, Threads& threads) {
  with_table_format(op.table.format, [&]<class W>(W) {
    for_each(threads, op.out.rows, op.out.width * kLanes,
             [&](Index row) { unpack_row<W>(op.table, op.tokens[row], op.out.data + row * op.out.stride); });
  });
}

}  // namespace
}  // namespace forerun
