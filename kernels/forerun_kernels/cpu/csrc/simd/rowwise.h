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
      for (float* head = begin; head < end; head += op.head_dim) {
        Floats first = load(head + i, left), second = load(head + half + i, left);
        save(head + i, first * cos - second * sin, left);
        save(head + half + i, second * cos + first * sin, left);
      }
    }
  });
}

void scale(const Scale& op, Threads& threads) {
  for_each(threads, op.x.rows, op.x.width, [&op](Index row) {
    const float *x = row_of(op.x, row), factor = op.factor;
    float* out = row_of(op.out, row);
    for (Index i = 0, left = op.x.width; left > 0; i += kLanes, left -= kLanes) {
      Floats product = load(x + i, left) * factor;
      save(out + i, op.add ? load(out + i, left) + product : product, left);
    }
  });
}

void take_rows(const TakeRows& op, Threads& threads) {
  for_each(threads, op.out.rows, op.out.width,
           [&](Index row) { memmove(row_of(op.out, row), row_of(op.x, op.index[row]), op.out.width * sizeof(float)); });
}

void put_rows(const PutRows& op, Threads& threads) {
  for_each(threads, op.x.rows, op.x.width, [&](Index row) {
    if (op.index[row] != kNone) memmove(row_of(op.out, op.index[row]), row_of(op.x, row), op.x.width * sizeof(float));
  });
}

}  // namespace
}  // namespace forerun
