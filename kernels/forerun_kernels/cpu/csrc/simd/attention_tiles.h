// The arithmetic of attention, for a few queries at a time.
#pragma once

#include "cache.h"

namespace forerun {
namespace {

constexpr int kTileVectors = 4;
// Positions in a chunk of the context, and dimensions in a tile of outputs.
constexpr Index kChunk = kTileVectors * kLanes;

// One side of a chunk, as runs of kLanes positions, and what to fetch while it is read.
template <class T>
struct Chunk {
  const T* runs[kTileVectors];
  Prefetcher ahead[kTileVectors];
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
  const Chunk<T> chunk = keys;
  Index dimension = 0;
  // Memory is fastest in one stream, so the runs ahead are fetched in turn, each during its share of the dimensions.
  for (int turn = 0; turn < kTileVectors; ++turn) {
    Prefetcher ahead = keys.ahead[turn];
    for (; dimension < (turn + 1) * head_dim / kTileVectors; dimension += 2) {
      ahead.after_reading<kTileVectors * kPair * sizeof(T)>();
      FORERUN_UNROLL
      for (int part = 0; part < 2; ++part) {
        auto keys_of = [&](int run) { return load_part(chunk.runs[run] + dimension * kLanes, part); };
        add_products<R>(queries + dimension + part, head_dim, keys_of, sums);
        // Without this the compiler holds both parts in registers at once, and spills the sums.
        asm volatile("" ::: "memory");
      }
    }
    keys.ahead[turn] = ahead;
  }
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
  for (Index position = patch.begin; position < patch.end;) {
    Index run = position / kLanes, run_end = min(patch.end, (run + 1) * kLanes);
    const T* value = values.runs[run] + position % kLanes * patch.head_dim + patch.dimension;
    Prefetcher ahead = values.ahead[run];
    for (; position < run_end; ++position, value += patch.head_dim) {
      ahead.after_reading<kChunk * sizeof(T)>();
      add_products<R>(
          weights + position, stride, [=](int v) { return load_part(value + v / 2 * kPair, v % 2); }, sums);
    }
    values.ahead[run] = ahead;
  }
  FORERUN_UNROLL
  for (int r = 0; r < R; ++r) {
    FORERUN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) saved[r][v] = sums[r][v];
  }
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
