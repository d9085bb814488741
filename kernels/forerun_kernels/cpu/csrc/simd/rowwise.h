// The kernels that turn one row into one row.
#pragma once

#include "exp.h"
#include "tiling.h"

namespace forerun {
namespace {

FORERUN_INLINE float* row_of(const View& view, Index row) { return view.data + row * view.stride; }

FORERUN_INLINE void normalize(const float* x, const float* weight, Index width, float eps, float* out) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    Floats part = load(x + i, width - i);
    squares = fma(part, part, squares);
  }
  float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
  for (Index i = 0; i < width; i += kLanes) {
    save(out + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

void rms_norm(const RmsNorm& op, Threads& threads) {
  for_each(threads, op.x.rows, op.x.width, [&op](Index row) {
    for (Index start = 0; start < op.x.width; start += op.width) {
      normalize(row_of(op.x, row) + start, op.weight, op.width, op.eps, row_of(op.out, row) + start);
    }
  });
}

void rotate(const Rotate& op, Threads& threads) {
  Index half = op.cos_sin.width / 2;
  for_each(threads, op.x.rows, op.x.width, [&op, half](Index row) {
    const float* angles = row_of(op.cos_sin, op.positions[row]);
    float *begin = row_of(op.x, row), *end = begin + op.x.width;
    for (Index i = 0; i < half; i += kLanes) {
      Index left = half - i;
      Floats cos = load(angles + i, left), sin = load(angles + half + i, left);
      for (float* head = begin; head < end; head += 2 * half) {
        Floats first = load(head + i, left), second = load(head + half + i, left);
        save(head + i, first * cos - second * sin, left);
        save(head + half + i, second * cos + first * sin, left);
      }
    }
  });
}

void swiglu(const Swiglu& op, Threads& threads) {
  Index width = op.out.width;
  for_each(threads, op.out.rows, 2 * width, [&op, width](Index row) {
    const float* gates = row_of(op.gate_up, row);
    float* out = row_of(op.out, row);
    for (Index i = 0; i < width; i += kLanes) {
      Floats gate = load(gates + i, width - i);
      save(out + i, gate / (1 + exp(-gate)) * load(gates + width + i, width - i), width - i);
    }
  });
}

void take_rows(const TakeRows& op, Threads& threads) {
  for_each(threads, op.out.rows, op.out.width,
           [&](Index row) { memmove(row_of(op.out, row), row_of(op.x, op.index[row]), op.out.width * sizeof(float)); });
}

}  // namespace
}  // namespace forerun
