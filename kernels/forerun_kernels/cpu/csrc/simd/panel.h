// Where a matrix's weights lie.
//
// A panel is kPanel adjacent outputs, one to a lane. It is cut along the inputs into strips of kStrip, padded with
// zeros, and a strip into steps that hold some inputs for each of the panel's vectors. A group of strips has a header
// with its scales, in the formats that have any.
//
// A matrix is one stream in the order of reading, unless kPlanar: then each of a panel's vectors lies in a plane of its
// own that runs through the whole matrix, and the headers follow the planes. On some cores several long streams
// come much faster than one.
#pragma once

#include "tiling.h"

namespace forerun {
namespace {

constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kPlanes = kPlanar ? kPanelVectors : 1;
constexpr int kStrip = 32;
constexpr int kStripVectors = kStrip / kLanes;

template <int R>
using Sums = Floats[R][kPanelVectors];

// A place in a panel whose steps have `Unit` bytes for each vector.
template <int Unit>
struct Steps {
  static constexpr int kStride = Unit * kPanelVectors / kPlanes;

  char* data;
  Index plane_bytes;

  FORERUN_INLINE char* at(Index step, int vector) const {
    return data + step * kStride + vector * (kPlanar ? plane_bytes : Unit);
  }

  FORERUN_INLINE void skip(Index steps) { data += steps * kStride; }

  template <int Count>
  FORERUN_INLINE void fetch_for(Prefetcher& ahead) const {
    ahead.after_reading<Count * kStride, kPlanes>(plane_bytes);
  }
};

// Where things lie in one panel of a matrix of format W.
template <class W>
struct Panel {
  static constexpr Index kStripStride = W::kStripBytes / kPlanes;

  Index strips, group_strips, plane_bytes;
  char *data, *headers;

  Panel(const Matrix& matrix, Index panel)
      : strips(ceil_div(matrix.inputs, kStrip)),
        group_strips(matrix.group_size / kStrip),
        plane_bytes(matrix.plane_bytes),
        data(matrix.data + panel * (kPlanar ? strips * kStripStride : matrix.panel_bytes)),
        headers(kPlanar ? matrix.data + kPlanes * plane_bytes + panel * groups() * W::kHeaderBytes : data) {}

  Index groups() const { return ceil_div(strips, group_strips); }
  Index group_bytes() const { return W::kHeaderBytes + group_strips * W::kStripBytes; }
  // From a group's weights to the next one's.
  Index group_stride() const { return kPlanar ? group_strips * kStripStride : group_bytes(); }
  char* header(Index group) const { return headers + group * (kPlanar ? W::kHeaderBytes : group_bytes()); }

  typename W::Strip strip(Index index) const {
    return {data + (kPlanar ? 0 : (index / group_strips + 1) * W::kHeaderBytes) + index * kStripStride, plane_bytes};
  }
};

// Some whole groups of a panel, and the inputs that they multiply.
template <class W>
struct Stretch {
  const char* header;
  typename W::Strip weights;
  Index strips, group_strips;
  const typename W::Input* inputs;  // [strips / W::kInputStrips][rows]
  Index rows;
  bool first;
};

float* bias_of(const Matrix& matrix, Index panel) {
  return reinterpret_cast<float*>(matrix.data + matrix.panels * matrix.panel_bytes) + panel * kPanel;
}

bool has_row_scales(Format format) { return format >= Format::e4m3; }

// Null in a format that has none.
float* row_scales_of(const Matrix& matrix, Index panel) {
  return has_row_scales(matrix.format) ? bias_of(matrix, matrix.panels + panel) : nullptr;
}

}  // namespace
}  // namespace forerun
