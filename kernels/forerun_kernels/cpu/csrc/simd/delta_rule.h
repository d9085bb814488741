// The gated delta rule. A task is one value head of one run.
//
// A state's columns do not affect each other, so a slab of them goes through the whole run while it stays in the L1
// cache. Each row is one pass over the slab, which updates it and multiplies it by that row's query and the next row's
// key. Either product is one chain over the key's dimensions, on the state as it would be saved, so a run may be cut
// anywhere. The lengths of queries and keys are divided out afterwards, as scalars.
#pragma once

#include "rowwise.h"

namespace forerun {
namespace {

constexpr int kSlabVectors = 4;
constexpr Index kSlab = kSlabVectors * kLanes;

using SlabRow = Floats[kSlabVectors];

// Up to kSlab columns of a state, with a row for each dimension of the key.
struct Slab {
  float* data;
  Index stride;
};

// The scalars of one row and head.
struct DeltaGates {
  float kept, strength, key_scale, query_scale;
};

// One row's change to a slab: `kept` times itself, plus the outer product of `key` and `change`.
struct DeltaStep {
  const float *key, *query, *next_key;
  float kept;
  SlabRow change;
};

float reciprocal_length(const float* x, Index count) {
  Floats squares{};
  for (Index i = 0; i < count; i += kLanes) squares = fma(load(x + i, count - i), load(x + i, count - i), squares);
  return 1 / __builtin_sqrtf(sum_of(squares) + 1e-6f);
}

void recall(Slab state, const float* key, Index key_dim, SlabRow& recalled, Prefetcher& prefetcher) {
  SlabRow sums = {};
  Prefetcher ahead = prefetcher;
  for (Index i = 0; i < key_dim; ++i, state.data += state.stride) {
    ahead.after_reading<sizeof(SlabRow)>();
    FORERUN_UNROLL
    for (int v = 0; v < kSlabVectors; ++v) sums[v] = fma(load(state.data + v * kLanes), splat(key[i]), sums[v]);
  }
  prefetcher = ahead;
  FORERUN_UNROLL
  for (int v = 0; v < kSlabVectors; ++v) recalled[v] = sums[v];
}

// With `Answers` it gives the new state's product with the query. Unless it is the `Last`, it gives that with the next
// key, and the last one fetches ahead.
template <bool Answers, bool Last>
__attribute__((noinline)) void advance(Slab from, Slab to, const DeltaStep& given, Index key_dim, SlabRow& answer,
                                       SlabRow& recalled, Prefetcher& prefetcher) {
  const DeltaStep step = given;
  SlabRow answers = {}, recalls = {};
  Prefetcher ahead = prefetcher;
  for (Index i = 0; i < key_dim; ++i, from.data += from.stride, to.data += to.stride) {
    if (Last) ahead.after_reading<sizeof(SlabRow)>();
    Floats key = splat(step.key[i]), query = splat(step.query[i]), next_key = splat(step.next_key[i]);
    FORERUN_UNROLL
    for (int v = 0; v < kSlabVectors; ++v) {
      Floats state = fma(key, step.change[v], load(from.data + v * kLanes) * step.kept);
      save(to.data + v * kLanes, state);
      if (Answers) answers[v] = fma(state, query, answers[v]);
      if (!Last) recalls[v] = fma(state, next_key, recalls[v]);
    }
  }
  prefetcher = ahead;
  FORERUN_UNROLL
  for (int v = 0; v < kSlabVectors; ++v) {
    answer[v] = answers[v];
    recalled[v] = recalls[v];
  }
}

class DeltaTask {
 public:
  static Index scratch_bytes(const DeltaRule& op) {
    return op.key_dim * sizeof(SlabRow) + op.values.rows * sizeof(DeltaGates);
  }

  DeltaTask(const DeltaRule& op, Run run, Index head, char* scratch)
      : op_(op),
        run_(run),
        head_(head),
        key_start_(head / (op.heads * op.key_dim / op.keys.width) * op.key_dim),
        working_{reinterpret_cast<float*>(scratch), kSlab},
        gates_(reinterpret_cast<DeltaGates*>(scratch + op.key_dim * sizeof(SlabRow))) {}

  // `next` is the state that this thread will probably read afterwards. It is fetched during two passes of each slab.
  void run(const float* next) const {
    for (Index i = 0; i < run_.rows; ++i) gates_[i] = gates_of(run_.first + i);
    Prefetcher ahead = Prefetcher(2).at(next);
    for (Index column = 0; column < op_.value_dim; column += kSlab) follow(column, ahead);
  }

 private:
  const float* key(Index row) const { return row_of(op_.keys, row) + key_start_; }
  const float* query(Index row) const { return row_of(op_.queries, row) + key_start_; }

  Slab slab_in(Index slot, Index column) const {
    return {op_.states + (slot * op_.heads + head_) * op_.key_dim * op_.value_dim + column, op_.value_dim};
  }

  // The rows of a head lie too far apart for the hardware to fetch them ahead.
  void fetch(const View& view, Index row, Index column, Index count) const {
    uintptr_t start = uintptr_t(view.data) + (row * view.stride + column) * sizeof(float);
    for (Index offset = 0; offset < count * Index(sizeof(float)); offset += kLineBytes) prefetch<1>(start + offset);
  }

  void fetch_vectors(Index row) const {
    fetch(op_.keys, row, key_start_, op_.key_dim);
    if (op_.out.data) fetch(op_.queries, row, key_start_, op_.key_dim);
  }

  DeltaGates gates_of(Index row) const {
    fetch_vectors(row + 4);
    fetch(op_.decays, row + 4, head_, 1);
    fetch(op_.strengths, row + 4, head_, 1);
    float decay = row_of(op_.decays, row)[head_] + op_.decay_bias[head_];
    float softplus = max(decay, 0.f) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(decay)));
    return {__builtin_expf(-op_.rates[head_] * softplus), 1 / (1 + __builtin_expf(-row_of(op_.strengths, row)[head_])),
            reciprocal_length(key(row), op_.key_dim),
            op_.out.data ? reciprocal_length(query(row), op_.key_dim) / __builtin_sqrtf(op_.key_dim) : 0};
  }

  void copy(Slab from, Slab to, Index count) const {
    for (Index i = 0; i < op_.key_dim; ++i, from.data += from.stride, to.data += to.stride) {
      FORERUN_UNROLL
      for (int v = 0; v < kSlabVectors; ++v) {
        save(to.data + v * kLanes, load(from.data + v * kLanes, count - v * kLanes), count - v * kLanes);
      }
    }
  }

  // A whole slab is read straight from its slot by the first row, and written straight to one by the last.
  void follow(Index column, Prefetcher& ahead) const {
    const Index count = min(kSlab, op_.value_dim - column), start = head_ * op_.value_dim + column;
    Slab state = run_.source != kNone && count == kSlab ? slab_in(run_.source, column) : working_;
    if (state.data == working_.data) {
      memset(working_.data, 0, op_.key_dim * sizeof(SlabRow));
      if (run_.source != kNone) copy(slab_in(run_.source, column), working_, count);
    }
    SlabRow recalled, answer;
    recall(state, key(run_.first), op_.key_dim, recalled, ahead);
    for (Index row = run_.first, end = row + run_.rows; row < end; ++row) {
      const DeltaGates gates = gates_[row - run_.first];
      const int32_t* saves = op_.runs.saves + row * kSavesPerRow;
      const bool last = row + 1 == end;
      if (!last) {
        fetch_vectors(row + 2);
        fetch(op_.values, row + 1, start, count);
      }
      DeltaStep step{key(row), query(row), key(last ? row : row + 1), gates.kept, {}};
      for (int v = 0; v < kSlabVectors; ++v) {
        Floats value = load(row_of(op_.values, row) + start + v * kLanes, count - v * kLanes);
        step.change[v] = (value - recalled[v] * (gates.kept * gates.key_scale)) * (gates.strength * gates.key_scale);
      }
      Index direct = last && count == kSlab ? max(saves[0], saves[1]) : kNone;
      Slab target = direct == kNone ? working_ : slab_in(direct, column);
      auto pass = op_.out.data ? (last ? advance<true, true> : advance<true, false>)
                               : (last ? advance<false, true> : advance<false, false>);
      pass(state, target, step, op_.key_dim, answer, recalled, ahead);
      state = target;
      for (int v = 0; op_.out.data && v < kSlabVectors; ++v) {
        save(row_of(op_.out, row) + start + v * kLanes, answer[v] * gates.query_scale, count - v * kLanes);
      }
      for (int i = 0; i < kSavesPerRow; ++i) {
        if (saves[i] != kNone && saves[i] != direct) copy(state, slab_in(saves[i], column), count);
      }
    }
  }

  const DeltaRule& op_;
  const Run run_;
  const Index head_, key_start_;
  const Slab working_;
  DeltaGates* const gates_;
};

void delta_rule(const DeltaRule& op, Threads& threads) {
  threads.reserve_own_scratch(DeltaTask::scratch_bytes(op));
  // Each thread starts with the same heads of every run, and so with an equal share however long the runs are.
  in_parallel(threads, op.heads * op.runs.count, [&op, &threads](Index task, int thread) {
    auto run_of = [&](Index index) { return op.runs.table[index % op.runs.count]; };
    if (run_of(task).rows == 0) return;
    Index next = task + 1;
    while (run_of(next).rows == 0) ++next;
    char* scratch = threads.own_scratch(thread);
    Index slot = run_of(next).source, head = next / op.runs.count;
    bool stored = slot != kNone && head < op.heads;
    const float* ahead =
        stored ? op.states + (slot * op.heads + head) * op.key_dim * op.value_dim : reinterpret_cast<float*>(scratch);
    DeltaTask(op, run_of(task), task / op.runs.count, scratch).run(ahead);
  });
}

}  // namespace
}  // namespace forerun
