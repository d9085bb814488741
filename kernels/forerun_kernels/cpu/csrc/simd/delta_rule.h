// The gated delta rule. A task is one value head of one run.
//
// A state's columns do not affect each other, so a slab of them goes through the whole run while it stays in the L1
// cache. Each row is one pass over the slab, which updates it and multiplies it by that row's query and the next row's
// key. Either product is one chain over the key's dimensions, on the state as it would be saved, so a run may be cut
// anywhere. The lengths of queries and keys are divided out afterwards, as scalars.
//
// In a tree, a row's slab is kept until its last child has read it. A row that does not follow its parent takes one
// more pass, for the product with its key.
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

// With `Answers` it gives the new state's product with the query. Unless it is the `Last` of a path, it gives that
// with the next key, and the last one fetches ahead.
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

// Where a row finds and leaves its state, among a task's working slabs. The state before a run is in slab 0.
struct DeltaTurn {
  int32_t from, to;
  int32_t next;        // the run's next row that is not left out, or kNone
  int32_t last_child;  // or kNone
};

// Fills in the turns of a run's rows, and returns how many slabs they need. `spare` has room for one slab a row.
Index plan_turns(const Runs& runs, Run run, DeltaTurn* turns, int32_t* spare) {
  const Index end = run.first + run.rows;
  DeltaTurn before{0, 0, kNone, kNone};
  auto parent_of = [&](Index row) -> DeltaTurn& {
    Index parent = row - 1 - skip_of(runs, row);
    return parent < run.first ? before : turns[parent];
  };
  DeltaTurn* previous = &before;
  for (Index row = run.first; row < end; ++row) {
    if (skip_of(runs, row) == kNone) continue;
    turns[row] = {0, 0, kNone, kNone};
    parent_of(row).last_child = previous->next = row;
    previous = turns + row;
  }
  Index slabs = 1, spares = 0;
  for (Index row = before.next; row != kNone; row = turns[row].next) {
    const DeltaTurn& parent = parent_of(row);
    turns[row].from = parent.to;
    turns[row].to = parent.last_child == row ? parent.to : spares ? spare[--spares] : slabs++;
    if (turns[row].last_child == kNone) spare[spares++] = turns[row].to;
  }
  return slabs;
}

class DeltaTask {
 public:
  static Index scratch_bytes(const DeltaRule& op, Index slabs) {
    return gate_bytes(op) + slabs * op.key_dim * sizeof(SlabRow);
  }

  DeltaTask(const DeltaRule& op, Run run, const DeltaTurn* turns, Index head, char* scratch)
      : op_(op),
        run_(run),
        head_(head),
        key_start_(head / (op.heads * op.key_dim / op.keys.width) * op.key_dim),
        turns_(turns),
        gates_(reinterpret_cast<DeltaGates*>(scratch)),
        slabs_(reinterpret_cast<float*>(scratch + gate_bytes(op))) {}

  // `next` is the state that this thread will probably read afterwards. It is fetched during two passes of each slab.
  void run(const float* next) const {
    Index first = run_.first, end = first + run_.rows;
    while (first < end && skip_of(op_.runs, first) == kNone) ++first;
    if (first == end) return;
    for (Index row = first; row != kNone; row = turns_[row].next) gates_[row] = gates_of(row);
    Prefetcher ahead = Prefetcher(2).at(next);
    for (Index column = 0; column < op_.value_dim; column += kSlab) follow(first, column, ahead);
  }

 private:
  static Index gate_bytes(const DeltaRule& op) { return round_up(op.values.rows * sizeof(DeltaGates), kLineBytes); }

  Slab working(Index slab) const { return {slabs_ + slab * op_.key_dim * kSlab, kSlab}; }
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
  void follow(Index first, Index column, Prefetcher& ahead) const {
    const Index count = min(kSlab, op_.value_dim - column), start = head_ * op_.value_dim + column;
    // No row's parent comes before a save, so the slot is never read once it may have been overwritten.
    const Slab source = run_.source != kNone && count == kSlab ? slab_in(run_.source, column) : working(0);
    if (source.data == slabs_) {
      memset(slabs_, 0, op_.key_dim * sizeof(SlabRow));
      if (run_.source != kNone) copy(slab_in(run_.source, column), source, count);
    }
    SlabRow recalled, answer;
    bool follows_parent = false;
    for (Index row = first; row != kNone; row = turns_[row].next) {
      const DeltaGates gates = gates_[row];
      const DeltaTurn turn = turns_[row];
      const int32_t* saves = op_.runs.saves + row * kSavesPerRow;
      const bool last = turn.next == kNone;
      Slab state = row - skip_of(op_.runs, row) == run_.first ? source : working(turn.from);
      // Only a run's first pass and its last fetch the next state, however many branches lie between.
      Prefetcher idle = Prefetcher(2).at(slabs_);
      if (!follows_parent) recall(state, key(row), op_.key_dim, recalled, row == first ? ahead : idle);
      follows_parent = !last && turn.next - 1 - skip_of(op_.runs, turn.next) == row;
      if (!last) {
        fetch_vectors(turn.next + 1);
        fetch(op_.values, turn.next, start, count);
      }
      DeltaStep step{key(row), query(row), key(last ? row : turn.next), gates.kept, {}};
      for (int v = 0; v < kSlabVectors; ++v) {
        Floats value = load(row_of(op_.values, row) + start + v * kLanes, count - v * kLanes);
        step.change[v] = (value - recalled[v] * (gates.kept * gates.key_scale)) * (gates.strength * gates.key_scale);
      }
      Index direct = last && count == kSlab ? max(saves[0], saves[1]) : kNone;
      Slab target = direct == kNone ? working(turn.to) : slab_in(direct, column);
      auto pass = op_.out.data ? (follows_parent ? advance<true, false> : advance<true, true>)
                               : (follows_parent ? advance<false, false> : advance<false, true>);
      pass(state, target, step, op_.key_dim, answer, recalled, last ? ahead : idle);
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
  const DeltaTurn* const turns_;
  DeltaGates* const gates_;
  float* const slabs_;
};

void delta_rule(const DeltaRule& op, Threads& threads) {
  const Index rows = op.values.rows;
  auto* turns = reinterpret_cast<DeltaTurn*>(threads.shared_scratch(rows * (sizeof(DeltaTurn) + sizeof(int32_t))));
  Index slabs = 1;
  for (const Run* run = op.runs.table; run < op.runs.table + op.runs.count; ++run) {
    slabs = max(slabs, plan_turns(op.runs, *run, turns, reinterpret_cast<int32_t*>(turns + rows)));
  }
  threads.reserve_own_scratch(DeltaTask::scratch_bytes(op, slabs));
  // Each thread starts with the same heads of every run, and so with an equal share however long the runs are.
  in_parallel(threads, op.heads * op.runs.count, [&op, &threads, turns](Index task, int thread) {
    auto run_of = [&](Index index) { return op.runs.table[index % op.runs.count]; };
    if (run_of(task).rows == 0) return;
    Index next = task + 1;
    while (run_of(next).rows == 0) ++next;
    char* scratch = threads.own_scratch(thread);
    Index slot = run_of(next).source, head = next / op.runs.count;
    bool stored = slot != kNone && head < op.heads;
    const float* ahead =
        stored ? op.states + (slot * op.heads + head) * op.key_dim * op.value_dim : reinterpret_cast<float*>(scratch);
    DeltaTask(op, run_of(task), turns, task / op.runs.count, scratch).run(ahead);
  });
}

}  // namespace
}  // namespace forerun
