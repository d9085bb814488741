// A mixture of experts. The rows that chose an expert go through it together, in `linear`'s own tiles, so each has the
// bits that it would have alone. A row's results are then added in the order of its logits, the largest first.
#pragma once

#include "activations.h"
#include "routing.h"

namespace forerun {
namespace {

// A thread takes whole bands, and so keeps their intermediate rows in its L2 cache, once those of the whole batch
// exceed this much for each thread, and there are enough bands for each thread to keep them all busy to the end.
constexpr Index kCachedBytes = 512 << 10;
constexpr Index kLeastWholeBands = 8;

// The steps of `linear` for one shape and format. Inputs are laid out as [parts][rows].
struct Product {
  Index input_bytes, parts;
  void (*prepare)(const float* x, Index width, char* inputs, Index rows);
  void (*copy)(const char* row, Index parts, char* inputs, Index rows);
  void (*multiply)(const Matrix&, Index panel, const char* inputs, Index rows, Floats (*)[kPanelVectors], Crossing);

  template <class W>
  Product(W, const Matrix& shape)
      : input_bytes(sizeof(typename W::Input)), parts(ceil_div(shape.inputs, W::kInputStrips * kStrip)) {
    using Input = typename W::Input;
    prepare = [](const float* x, Index width, char* inputs, Index rows) {
      prepare_row<W>(x, width, reinterpret_cast<Input*>(inputs), rows);
    };
    copy = [](const char* row, Index parts, char* inputs, Index rows) {
      for (Index i = 0; i < parts; ++i)
        memcpy(inputs + i * rows * sizeof(Input), row + i * sizeof(Input), sizeof(Input));
    };
    multiply = [](const Matrix& matrix, Index panel, const char* inputs, Index rows, Floats(*sums)[kPanelVectors],
                  Crossing crossing) {
      Epilogue(matrix, panel).fetch();
      multiply_panel(Panel<W>(matrix, panel), reinterpret_cast<const Input*>(inputs), rows, sums, crossing);
    };
  }

  Product() = default;

  Index row_bytes() const { return parts * input_bytes; }
};

Product product_for(const Matrix& shape) {
  Product product;
  with_product(shape, [&](auto format) { product = {format, shape}; });
  return product;
}

class Mixture {
 public:
  Mixture(const MixExperts& op, Threads& threads, Product (*choose)(const Matrix&))
      : op_(op),
        threads_(threads),
        gate_up_(choose(*op.experts.gate_ups)),
        down_(choose(*op.experts.downs)),
        width_(op.experts.downs->inputs),
        places_(op.x.rows * op.routing.top_k),
        // The spare vector keeps rows of a power of two out of each other's cache sets.
        inner_stride_(round_up(2 * width_, kLanes) + kLanes),
        inputs_bytes_(round_up(max(gate_up_.row_bytes(), down_.row_bytes()), kLineBytes)),
        work_bytes_(inputs_bytes_ + inner_stride_ * sizeof(float)) {
    place_arrays(uintptr_t(threads.shared_scratch(place_arrays(0))));
  }

  void run() {
    for_each(threads_, op_.x.rows, op_.x.width + 4 * op_.experts.count, [this](Index row) {
      route(row_of(op_.logits, row), op_.experts.count, op_.routing, choices_ + row * op_.routing.top_k);
      gate_up_.prepare(row_of(op_.x, row), op_.x.width, prepared_ + row * gate_up_.row_bytes(), 1);
    });
    band_count_ = sort_by_expert(op_, choices_, cursors_, rows_, bands_);
    bool large = places_ * work_bytes_ > kCachedBytes * threads_.count();
    large&& band_count_ >= kLeastWholeBands* threads_.count() ? share_bands() : share_panels();
    for_each(threads_, op_.experts.downs->panels, places_ * kPanel, [this](Index panel) { add_up(panel); });
  }

 private:
  // A band's working memory is the inputs of its present product, and then its gates and values.
  View inner(const Band& band, char* work) const {
    return {reinterpret_cast<float*>(work + band.rows * inputs_bytes_), band.rows, 2 * width_, inner_stride_};
  }

  // Returns the address after the last.
  uintptr_t place_arrays(uintptr_t at) {
    auto place = [&at]<class T>(T*& array, Index count) {
      array = reinterpret_cast<T*>(at);
      at += round_up(count * sizeof(T), kLineBytes);
    };
    place(choices_, places_);
    place(cursors_, op_.experts.count);
    place(rows_, places_);
    place(bands_, most_bands(places_, op_.experts.count));
    place(prepared_, op_.x.rows * gate_up_.row_bytes());
    place(results_, op_.experts.downs->panels * places_);
    place(work_, places_ * work_bytes_);
    return at;
  }

  void share_bands() const {
    threads_.reserve_own_scratch(kBandRows * work_bytes_);
    in_parallel(threads_, band_count_, [this](Index task, int thread) {
      const Band& band = bands_[task];
      const Matrix &down = op_.experts.downs[band.expert], &next = op_.experts.gate_ups[expert_after(task)];
      char* work = threads_.own_scratch(thread);
      gather(band, work);
      for (Index panel = 0; panel < next.panels; ++panel) project_up(band, panel, work, down);
      gate(band, work);
      for (Index panel = 0; panel < down.panels; ++panel) project_down(band, panel, work, next);
    });
  }

  void share_panels() const {
    const Experts& experts = op_.experts;
    auto work = [this](Index band) { return work_ + bands_[band].first * work_bytes_; };
    Index mean_rows = ceil_div(places_, band_count_);
    for_each(threads_, band_count_, mean_rows * op_.x.width / 2, [&](Index band) { gather(bands_[band], work(band)); });
    in_parallel(threads_, band_count_ * experts.gate_ups->panels, [&](Index task, int) {
      Index band = task / experts.gate_ups->panels, panel = task % experts.gate_ups->panels;
      project_up(bands_[band], panel, work(band), experts.gate_ups[expert_after(band)]);
    });
    for_each(threads_, band_count_, mean_rows * 2 * width_, [&](Index band) { gate(bands_[band], work(band)); });
    in_parallel(threads_, band_count_ * experts.downs->panels, [&](Index task, int) {
      Index band = task / experts.downs->panels, panel = task % experts.downs->panels;
      project_down(bands_[band], panel, work(band), experts.downs[expert_after(band)]);
    });
  }

  Index expert_after(Index band) const { return bands_[min(band + 1, band_count_ - 1)].expert; }

  void gather(const Band& band, char* work) const {
    for (Index r = 0; r < band.rows; ++r) {
      const char* row = prepared_ + rows_[band.first + r] * gate_up_.row_bytes();
      gate_up_.copy(row, gate_up_.parts, work + r * gate_up_.input_bytes, band.rows);
    }
  }

  // `next` is the matrix that this thread will probably read afterwards.
  void project_up(const Band& band, Index panel, char* work, const Matrix& next) const {
    const Matrix& matrix = op_.experts.gate_ups[band.expert];
    Sums<kBandRows> sums;
    gate_up_.multiply(matrix, panel, work, band.rows, sums, {matrix, next});
    write_panel(matrix, panel, sums, inner(band, work), false);
  }

  void gate(const Band& band, char* work) const {
    for (Index r = 0; r < band.rows; ++r) {
      float *gates = row_of(inner(band, work), r), *ups = gates + width_;
      activate(op_.activation, gates, false, ups, width_, ups);
      down_.prepare(ups, width_, work + r * down_.input_bytes, band.rows);
    }
  }

  // The tiles write straight to the results, so that the misses of those writes are spread over the arithmetic.
  void project_down(const Band& band, Index panel, const char* work, const Matrix& next) const {
    const Matrix& matrix = op_.experts.downs[band.expert];
    Floats(*sums)[kPanelVectors] = results_ + panel * places_ + band.first;
    down_.multiply(matrix, panel, work, band.rows, sums, {matrix, next});
    const Epilogue finish(matrix, panel);
    for (Index r = 0; r < band.rows; ++r) {
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = finish(sums[r][v], v);
    }
  }

  // The reads jump about within a panel's results, so the next panel's are fetched in order meanwhile.
  void add_up(Index panel) const {
    const Floats(*results)[kPanelVectors] = results_ + panel * places_;
    uintptr_t ahead = uintptr_t(results + places_);
    const Choice* choice = choices_;
    for (Index row = 0; row < op_.x.rows; ++row) {
      Floats sums[kPanelVectors] = {};
      for (const Choice* end = choice + op_.routing.top_k; choice < end; ++choice, ahead += sizeof sums) {
        prefetch<sizeof sums>(ahead);
        FORERUN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[v] = fma(results[choice->place][v], splat(choice->weight), sums[v]);
      }
      FORERUN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Index column = panel * kPanel + v * kLanes;
        save(row_of(op_.out, row) + column, sums[v], op_.out.width - column);
      }
    }
  }

  const MixExperts& op_;
  Threads& threads_;
  const Product gate_up_, down_;
  const Index width_, places_, inner_stride_;
  const Index inputs_bytes_, work_bytes_;  // for each row of a band
  Index band_count_;
  Choice* choices_;  // [rows][top_k]
  int32_t *cursors_, *rows_;
  Band* bands_;
  char* prepared_;                    // each row of x, rounded once for all its experts
  Floats (*results_)[kPanelVectors];  // [panels][places]
  char* work_;
};

void mix_experts(const MixExperts& op, Threads& threads) {
  if (op.x.rows > 0) Mixture(op, threads, product_for).run();
}

}  // namespace
}  // namespace forerun
