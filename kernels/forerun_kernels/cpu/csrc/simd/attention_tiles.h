// The arithmetic of attention, for a few queries at a time.
#pragma once

#include "cache.h"

namespace forerun {
namespace {

constexpr int kTileVectors = 4;
// Positions in a chunk of the context, and dimensions in a tile of outputs.
constexpr Index kChunk = kTileVectors * kLanes;

// Fetches kTileVectors runs while a chunk is read `passes` times, a share in each pass. Where several streams come
// faster than one, the runs give a line in turn.
class RunFetcher {
 public:
  const void* runs[kTileVectors];
  uintptr_t fetched = 0;  // bytes

  RunFetcher(Index run_bytes, Index passes)
      : run_bytes_(run_bytes), reciprocal_(ceil_div(kWhole, run_bytes)), share_(ceil_div(kWhole, passes)) {}

  // `done` is a copy of `fetched` that can stay in a register.
  template <int Bytes>
  FORERUN_INLINE void after_reading(uintptr_t& done) const {
    FORERUN_UNROLL
    for (int offset = 0; offset < Bytes; offset += kLineBytes) {
      uintptr_t at = done + offset, run = kPlanar ? at / kLineBytes : at * reciprocal_ / kWhole;
      uintptr_t within = kPlanar ? run / kTileVectors * kLineBytes : at - run * run_bytes_;
      prefetch<1>(uintptr_t(runs[run % kTileVectors]) + within);
    }
    done += (Bytes * share_ + kWhole - 1) / kWhole;
  }

 private:
  static constexpr uintptr_t kWhole = 1 << 24;
  uintptr_t run_bytes_, reciprocal_, share_;
};

// One side of a chunk, as runs of kLanes positions, and what to fetch while it is read.
template <class T>
struct Chunk {
  const T* runs[kTileVectors];
  RunFetcher ahead;
};

template <int R, class Load>
FORERUN_INLINE void add_products(const float* factors, Index stride, Load load_vector,
                                 Floats (&sums)[R][kTileVectors]) {
  FORERUN_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    Floats vector = load_vector(v);
    FORERUN_UNROLL
    for (int r = 0; r < R; ++r) sums[r][v] = fma(vector, splat(factors[r * stride]), sums[r][v]);
  }
}

template <int R, class T>
__attribute__((noinline)) void score_tile(const float* queries, Index head_dim, Chunk<T>& keys, float* scores,
                                          Index stride) {
  Floats sums[R][kTileVectors] = {};
  const T* runs[kTileVectors];
  FORERUN_UNROLL
  for (int run = 0; run < kTileVectors; ++run) runs[run] = keys.runs[run];
  uintptr_t fetched = keys.ahead.fetched;
  for (Index dimension = 0; dimension < head_dim; dimension += 2) {
    keys.ahead.template after_reading<kTileVectors * kPair * sizeof(T)>(fetched);
    FORERUN_UNROLL
    for (int part = 0; part < 2; ++part) {
      auto keys_of = [&](int run) { return load_part(runs[run] + dimension * kLanes, part); };
      add_products<R>(queries + dimension + part, head_dim, keys_of, sums);
      // Without this the compiler holds both parts in registers at once, and spills the sums.
      asm volatile("" ::: "memory");
    }
  }
  keys.ahead.fetched = fetched;
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) save(scores + r * stride + v * kLanes, sums[r][v]);
  }
}

// The part of a chunk's values that one tile adds up.
struct Patch {
  Index begin, end, dimension, head_dim;
};

template <int R, class T>
__attribute__((noinline)) void mix_tile(const float* weights, Index stride, Chunk<T>& values, Patch patch,
                                        Floats (*saved)[kTileVectors]) {
  Floats sums[R][kTileVectors];
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) sums[r][v] = saved[r][v];
  }
  uintptr_t fetched = values.ahead.fetched;
  for (Index position = patch.begin; position < patch.end;) {
    Index run = position / kLanes, run_end = min(patch.end, (run + 1) * kLanes);
    const T* value = values.runs[run] + position % kLanes * patch.head_dim + patch.dimension;
    for (; position < run_end; ++position, value += patch.head_dim) {
      values.ahead.template after_reading<kChunk * sizeof(T)>(fetched);
      add_products<R>(
          weights + position, stride, [=](int v) { return load_part(value + v / 2 * kPair, v % 2); }, sums);
    }
  }
  values.ahead.fetched = fetched;
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) saved[r][v] = sums[r][v];
  }
}

// Goes on with one query's sums, over values that lie anywhere.
template <class T>
void mix_scattered(const float* weights, const T* const* values, Index count, Index dimension,
                   Floats (*saved)[kTileVectors]) {
  Floats sums[1][kTileVectors];
  FORERUN_UNROLL
  for (int v = 0; v < kTileVectors; ++v) sums[0][v] = saved[0][v];
  for (Index i = 0; i < count; ++i) {
    const T* value = values[i] + dimension;
    add_products<1>(
        weights + i, 0, [=](int v) { return load_part(value + v / 2 * kPair, v % 2); }, sums);
  }
  FORERUN_UNROLL
  for (int v = 0; v < kTileVectors; ++v) saved[0][v] = sums[0][v];
}

// Turns scores into unnormalized weights, of zero for the first `hidden`, and returns their sum, to which a sink
// adds its own weight last.
float soften(float* scores, Index hidden, Index length, const float* sink) {
  for (Index i = 0; i < hidden; ++i) scores[i] = -kInfinity;
  save(scores + length, splat(-kInfinity));
  Floats largest = splat(-kInfinity), sum{};
  for (Index i = 0; i < length; i += kLanes) largest = max(load(scores + i), largest);
  float top = sink ? max(*sink, max_of(largest)) : max_of(largest);
  for (Index i = 0; i < length; i += kLanes) {
    Floats weights = exp(load(scores + i) - top);
    save(scores + i, weights);
    sum += weights;
  }
  return sink ? sum_of(sum) + exp(splat(*sink - top))[0] : sum_of(sum);
}

}  // namespace
}  // namespace forerun
