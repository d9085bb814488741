// Matrix products. Each output is one chain of additions in the order of its inputs: tasks, tiles and stretches
// only decide when the chain is continued.
#pragma once

#include "minifloats.h"
#include "rowwise.h"
#include "wide_groups.h"

namespace forerun {
namespace {

// A band of rows stays in the L2 cache while every panel passes by.
constexpr Index kBandRows = 96;
// A stretch of a panel stays in the L1 cache while every tile of a band's rows passes by.
constexpr Index kStretchBytes = kPlanar ? 8 << 10 : 16 << 10;
// In a plane, prefetches from further ahead than the hardware's own disturb those.
constexpr Index kPrefetchBytes = kPlanar ? 384 : 8 << 10;
// Prefetches change their course only between stretches, so those are short where they cross to another matrix.
constexpr Index kCrossingBytes = 2 << 10;
// Beside planes the headers are too slow a stream for the hardware to follow.
constexpr Index kHeaderPrefetchBytes = 512;

// At the pace of a single row, Zen 4's own prefetcher streams faster alone than with help.
inline Index prefetch_distance([[maybe_unused]] Index rows) {
#ifdef __x86_64__
  if (!kPlanar && rows == 1 && __builtin_cpu_is("amdfam19h")) return 0;
#endif
  return kPrefetchBytes;
}

// Walks through a stretch, and finds each group's header beside the weights or among them.
template <class W>
struct Cursor {
  const char *header = nullptr, *next_header;
  typename W::Strip weights;
  Index left_in_group = 0;

  FORERUN_INLINE explicit Cursor(const Stretch<W>& stretch) : next_header(stretch.header), weights(stretch.weights) {
    if (!kPlanar) weights.data -= W::kHeaderBytes;
  }

  FORERUN_INLINE void find_header(Index group_strips, Prefetcher& ahead) {
    if (W::kHeaderBytes == 0 || left_in_group != 0) return;
    if constexpr (kPlanar) {
      prefetch<W::kHeaderBytes>(uintptr_t(next_header) + kHeaderPrefetchBytes);
      header = next_header;
      next_header += W::kHeaderBytes;
    } else {
      ahead.after_reading<W::kHeaderBytes>();
      header = weights.data;
      weights.data += W::kHeaderBytes;
    }
    left_in_group = group_strips;
  }

  FORERUN_INLINE void advance() {
    weights.skip(W::kInputStrips * W::kStripSteps);
    left_in_group -= W::kInputStrips;
  }
};

template <class W, int R>
__attribute__((noinline)) void multiply_tile(const Stretch<W>& stretch, Index row, Floats (*saved)[kPanelVectors],
                                             Prefetcher& prefetcher) {
  Sums<R> sums;
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = stretch.first ? Floats{} : saved[r][v];
  }
  Prefetcher ahead = prefetcher;
  Cursor<W> at(stretch);
  const typename W::Input* inputs = stretch.inputs + row;
  for (Index left = stretch.strips; left > 0; --left, at.advance(), inputs += stretch.rows) {
    at.find_header(stretch.group_strips, ahead);
    if (2 * R > W::kTileRows) prefetch<R * sizeof *inputs>(uintptr_t(inputs + R));
    W::template multiply<R>(at.header, at.weights, inputs, sums, ahead);
  }
  prefetcher = ahead;
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) saved[r][v] = sums[r][v];
  }
}

// For a format that multiplies several strips at once.
template <class W, int R>
requires(W::kInputStrips > 1)
    __attribute__((noinline)) void multiply_tile(const Stretch<W>& stretch, Index row, Floats (*saved)[kPanelVectors],
                                                 Prefetcher& prefetcher) {
  if (stretch.first) memset(saved, 0, sizeof(Sums<R>));
  Prefetcher ahead = prefetcher;
  Cursor<W> at(stretch);
  const typename W::Input* inputs = stretch.inputs + row;
  for (Index left = stretch.strips; left > 0; left -= W::kInputStrips, at.advance(), inputs += stretch.rows) {
    at.find_header(stretch.group_strips, ahead);
    W::template multiply_group<R>(at.header, at.weights, min<Index>(left, W::kInputStrips), inputs, saved, ahead);
  }
  prefetcher = ahead;
}

// For a format that scales each group's sums of floats. Those take the registers, and the totals stay in memory.
template <class W, int R>
requires(W::kScalesSums)
    __attribute__((noinline)) void multiply_tile(const Stretch<W>& stretch, Index row, Floats (*saved)[kPanelVectors],
                                                 Prefetcher& prefetcher) {
  if (stretch.first) memset(saved, 0, sizeof(Sums<R>));
  Prefetcher ahead = prefetcher;
  const char* header = stretch.header;
  typename W::Strip weights = stretch.weights;
  const typename W::Input* inputs = stretch.inputs + row;
  for (Index left = stretch.strips; left > 0; left -= stretch.group_strips) {
    if (kPlanar) prefetch<W::kHeaderBytes>(uintptr_t(header) + kHeaderPrefetchBytes);
    if (!kPlanar) ahead.after_reading<W::kHeaderBytes>();
    Sums<R> sums = {};
    for (Index strips = min(left, stretch.group_strips); strips > 0; --strips, inputs += stretch.rows) {
      if (2 * R > W::kTileRows) prefetch<R * sizeof *inputs>(uintptr_t(inputs + stretch.rows));
      W::template multiply<R>(weights, inputs, sums, ahead);
      weights.skip(W::kStripSteps);
    }
    FORERUN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats scale = load(header + v * sizeof(Floats));
      FORERUN_UNROLL
      for (int r = 0; r < R; ++r) saved[r][v] = fma(sums[r][v], scale, saved[r][v]);
    }
    header = kPlanar ? header + W::kHeaderBytes : weights.data;
    if (!kPlanar) weights.data += W::kHeaderBytes;
  }
  prefetcher = ahead;
}

// Prefetches that would pass the end of one matrix's weights, or of its first plane, go on at the start of the next.
struct Crossing {
  uintptr_t end = UINTPTR_MAX, next = 0;

  Crossing() = default;
  Crossing(const Matrix& from, const Matrix& to)
      : end(uintptr_t(from.data + from.plane_bytes)), next(uintptr_t(to.data)) {}

  bool passed_at(const char* data, Index offset) const { return uintptr_t(data) + offset >= end; }

  const void* at(const char* data, Index offset) const {
    return reinterpret_cast<const void*>(uintptr_t(data) + offset + (passed_at(data, offset) ? next - end : 0));
  }
};

template <class W>
void multiply_panel(const Panel<W>& panel, const typename W::Input* inputs, Index rows, Floats (*sums)[kPanelVectors],
                    Crossing crossing = {}) {
  Pieces tiles(rows, W::kTileRows);
  bool reused = tiles.count > 1;
  Prefetcher prefetcher(tiles.count);
  Index groups = reused ? max<Index>(1, kStretchBytes / panel.group_bytes()) : panel.groups();
  Index distance = prefetch_distance(rows) + (reused ? groups * panel.group_stride() : 0);
  if (!reused && crossing.passed_at(panel.data, groups * panel.group_stride() + distance)) {
    groups = max<Index>(1, kCrossingBytes / panel.group_bytes());
  }
  for (Index group = 0; group * panel.group_strips < panel.strips; group += groups) {
    Index strip = group * panel.group_strips;
    Index strips = min(groups * panel.group_strips, panel.strips - strip);
    const typename W::Input* first = inputs + strip / W::kInputStrips * rows;
    Stretch<W> stretch{panel.header(group), panel.strip(strip), strips, panel.group_strips, first, rows, group == 0};
    Prefetcher ahead = prefetcher.at(crossing.at(stretch.weights.data, distance));
    for (Index tile = 0; tile < tiles.count; ++tile) {
      Index row = tiles.begin(tile);
      with_constant<W::kTileRows>(tiles.size(tile),
                                  [&]<int R> { multiply_tile<W, R>(stretch, row, sums + row, ahead); });
    }
  }
}

// Turns a panel's sums into its outputs.
class Epilogue {
 public:
  Epilogue(const Matrix& matrix, Index panel) : bias_(bias_of(matrix, panel)), scales_(row_scales_of(matrix, panel)) {}

  FORERUN_INLINE void fetch() const {
    prefetch<kPanel * sizeof(float)>(uintptr_t(bias_));
    if (scales_) prefetch<kPanel * sizeof(float)>(uintptr_t(scales_));
  }

  FORERUN_INLINE Floats operator()(Floats sums, int vector) const {
    return (scales_ ? sums * load(scales_ + vector * kLanes) : sums) + load(bias_ + vector * kLanes);
  }

 private:
  const float *bias_, *scales_;
};

void write_panel(const Matrix& matrix, Index panel, const Sums<kBandRows>& sums, View band, bool add) {
  const Epilogue finish(matrix, panel);
  Index width = min<Index>(kPanel, band.width - panel * kPanel);
  for (Index r = 0; r < band.rows; ++r) {
    float* out = row_of(band, r) + panel * kPanel;
    for (Index column = 0; column < width; column += kLanes) {
      Floats result = finish(sums[r][column / kLanes], column / kLanes);
      save(out + column, add ? load(out + column, width - column) + result : result, width - column);
    }
  }
}

// Writes one row of x in the form that W multiplies, with `stride` between its parts.
template <class W>
void prepare_row(const float* x, Index width, typename W::Input* inputs, Index stride) {
  constexpr int kVectors = W::kInputStrips * kStripVectors;
  for (Index column = 0; column < width; column += kVectors * kLanes, inputs += stride) {
    Floats part[kVectors];
    if (width - column >= kVectors * kLanes) {
      FORERUN_UNROLL
      for (int v = 0; v < kVectors; ++v) part[v] = load(x + column + v * kLanes);
    } else {
      memset(part, 0, sizeof part);
      memcpy(part, x + column, (width - column) * sizeof(float));
    }
    W::prepare(part, *inputs);
  }
}

// The same, for the columns of x that `order` names.
template <class W>
void gather_row(const float* x, const int32_t* order, Index width, typename W::Input* inputs, Index stride) {
  constexpr Index kColumns = W::kInputStrips * kStrip;
  for (Index column = 0; column < width; column += kColumns, inputs += stride) {
    float gathered[kColumns] = {};
    for (Index i = 0; i < min(kColumns, width - column); ++i) gathered[i] = x[order[column + i]];
    prepare_row<W>(gathered, kColumns, inputs, stride);
  }
}

template <class W>
void linear_in(const Linear& op, Threads& threads) {
  using Input = typename W::Input;
  Index parts = ceil_div(op.matrix.inputs, W::kInputStrips * kStrip);
  Pieces bands(op.x.rows, kBandRows);
  auto* inputs = reinterpret_cast<Input*>(threads.shared_scratch(op.x.rows * parts * sizeof(Input)));
  for_each(threads, op.x.rows, op.x.width, [&](Index row) {
    Index band = 0;
    while (bands.begin(band + 1) <= row) ++band;
    Input* first = inputs + bands.begin(band) * parts + (row - bands.begin(band));
    const float* x = op.x.data + row * op.x.stride;
    if (op.order) return gather_row<W>(x, op.order, op.matrix.inputs, first, bands.size(band));
    prepare_row<W>(x, op.x.width, first, bands.size(band));
  });
  in_parallel(threads, bands.count * op.matrix.panels, [&op, inputs, parts, bands](Index task, int) {
    Index band = task / op.matrix.panels, panel = task % op.matrix.panels;
    Sums<kBandRows> sums;
    multiply_panel(Panel<W>(op.matrix, panel), inputs + bands.begin(band) * parts, bands.size(band), sums);
    write_panel(op.matrix, panel, sums,
                {row_of(op.out, bands.begin(band)), bands.size(band), op.out.width, op.out.stride}, op.add);
  });
}

template <class Visit>
void with_product(const Matrix& matrix, Visit visit) {
  if (!with_wide_format(matrix, visit)) with_format(matrix.format, visit);
}

void linear(const Linear& op, Threads& threads) {
  if (op.x.rows > 0) with_product(op.matrix, [&]<class W>(W) { linear_in<W>(op, threads); });
}

}  // namespace
}  // namespace forerun
