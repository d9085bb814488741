// Gates and caps, which work on each number by itself.
#pragma once

#include "exp.h"
#include "rowwise.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats times_sigmoid(Floats factor, Floats x) { return factor / (1 + exp(-x)); }

// Near zero the quotient would cancel, so the series takes over.
FORERUN_INLINE Floats tanh(Floats x) {
  constexpr float kTaylor[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
  Floats size = magnitude(x), decay = exp(-2 * size), series = splat(62.f / 2835);
  FORERUN_UNROLL
  for (float coefficient : kTaylor) series = fma(series, x * x, splat(coefficient));
  Floats result = size < 0.3f ? series * size : (1 - decay) / (1 + decay);
  return x < 0 ? -result : result;
}

// With `one_gate`, gates[0] serves every column.
void activate(Activation activation, const float* gates, bool one_gate, const float* ups, Index width, float* out) {
  auto each = [=](auto combine) {
    Floats first = splat(width > 0 ? *gates : 0);
    for (Index i = 0; i < width; i += kLanes) {
      save(out + i, combine(one_gate ? first : load(gates + i, width - i), load(ups + i, width - i)), width - i);
    }
  };
  constexpr float kGeluSlope = 1.59576912f, kGeluCubic = 0.044715f;
  switch (activation.kind) {
    case Activation::Kind::silu: return each([](Floats g, Floats u) { return times_sigmoid(g, g) * u; });
    case Activation::Kind::sigmoid: return each([](Floats g, Floats u) { return times_sigmoid(u, g); });
    case Activation::Kind::gelu:
      return each([](Floats g, Floats u) { return times_sigmoid(g, kGeluSlope * (g + kGeluCubic * g * g * g)) * u; });
    case Activation::Kind::clamped:
      return each([alpha = activation.alpha, limit = splat(activation.limit)](Floats g, Floats u) {
        g = min(limit, g);  // in this order, a NaN is kept
        return times_sigmoid(g, alpha * g) * (max(-limit, min(limit, u)) + 1);
      });
  }
}

void glu(const Glu& op, Threads& threads) {
  for_each(threads, op.out.rows, 2 * op.out.width, [&op](Index row) {
    activate(op.activation, row_of(op.gate, row), op.gate.width == 1, row_of(op.up, row), op.out.width,
             row_of(op.out, row));
  });
}

// A row of logits is long enough to share between threads.
void soft_cap(const SoftCap& op, Threads& threads) {
  constexpr Index kTaskColumns = 8 << 10;
  Index pieces = ceil_div(op.x.width, kTaskColumns);
  for_each(threads, op.x.rows * pieces, 2 * min(op.x.width, kTaskColumns), [&op, pieces](Index task) {
    Index begin = task % pieces * kTaskColumns, end = min(op.x.width, begin + kTaskColumns);
    float *x = row_of(op.x, task / pieces), cap = op.cap;
    for (Index i = begin; i < end; i += kLanes) save(x + i, cap * tanh(load(x + i, end - i) / cap), end - i);
  });
}

}  // namespace
}  // namespace forerun
