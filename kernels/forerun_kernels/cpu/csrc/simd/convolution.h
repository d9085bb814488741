// The short causal convolution of a recurrent layer. An output is one chain over the taps, oldest first. A task is
// some columns of one run.
#pragma once

#include "activations.h"

namespace forerun {
namespace {

constexpr Index kConvolvedColumns = 512;

template <int Taps>
void convolve_run(const Convolve& op, Run run, Index column) {
  const Index count = min(kConvolvedColumns, op.x.width - column), bytes = count * sizeof(float);
  auto state = [&](Index slot, int tap) { return op.states + (slot * (Taps - 1) + tap) * op.x.width + column; };
  // A copy, since a save may overwrite the slot that the run started from.
  float earlier[Taps - 1][kConvolvedColumns];
  const float *window[Taps], *weights[Taps];
  for (int tap = 0; tap < Taps; ++tap) weights[tap] = row_of(op.weight, tap) + column;
  for (int tap = 0; tap < Taps - 1; ++tap) {
    run.source == kNone ? memset(earlier[tap], 0, bytes) : memcpy(earlier[tap], state(run.source, tap), bytes);
  }
  for (Index row = run.first; row < run.first + run.rows; ++row) {
    if (skip_of(op.runs, row) == kNone) continue;
    for (Index tap = Taps - 1, at = row; tap >= 0; --tap) {
      window[tap] = at < run.first ? earlier[Taps - 1 + at - run.first] : row_of(op.x, at) + column;
      at -= 1 + (at < run.first ? 0 : skip_of(op.runs, at));
    }
    uintptr_t ahead = uintptr_t(window[Taps - 1]) + 2 * op.x.stride * sizeof(float);
    float* out = row_of(op.out, row) + column;
    for (Index i = 0; i < count; i += kLanes) {
      prefetch<1>(ahead + i * sizeof(float));
      Floats sum{};
      FORERUN_UNROLL
      for (int tap = 0; tap < Taps; ++tap)
        sum = fma(load(window[tap] + i, count - i), load(weights[tap] + i, count - i), sum);
      save(out + i, times_sigmoid(sum, sum), count - i);
    }
    for (int i = 0; i < kSavesPerRow; ++i) {
      Index slot = op.runs.saves[row * kSavesPerRow + i];
      for (int tap = 0; slot != kNone && tap < Taps - 1; ++tap) memcpy(state(slot, tap), window[tap + 1], bytes);
    }
  }
}

void convolve(const Convolve& op, Threads& threads) {
  if (op.runs.count == 0) return;
  Index pieces = ceil_div(op.x.width, kConvolvedColumns), rows = ceil_div(op.x.rows, op.runs.count);
  Index elements = min(op.x.width, kConvolvedColumns) * (2 * rows + 2 * op.weight.rows);
  // Each thread starts with the same columns of every run, and so with an equal share however long the runs are.
  for_each(threads, pieces * op.runs.count, elements, [&op](Index task) {
    Run run = op.runs.table[task % op.runs.count];
    if (run.rows == 0) return;
    with_constant<kMostTaps - 1>(op.weight.rows - 1, [&]<int Earlier> {
      convolve_run<Earlier + 1>(op, run, task / op.runs.count * kConvolvedColumns);
    });
  });
}

}  // namespace
}  // namespace forerun
