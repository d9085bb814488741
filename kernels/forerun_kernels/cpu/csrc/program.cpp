#include "program.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace forerun {
namespace {

void check_indices(const char* what, const int32_t* indices, Index count, Index limit, Index least = 0) {
  for (Index i = 0; i < count; ++i) {
    if (indices[i] >= least && indices[i] < limit) continue;
    throw std::out_of_range(std::string(what) + " " + std::to_string(indices[i]) + " is outside the range from " +
                            std::to_string(least) + " to " + std::to_string(limit - 1));
  }
}

// Places rise, and none lies before its position.
void check_detour(const Detour& detour, Index position, Index places) {
  check_indices("detour length", &detour.length, 1, std::min<Index>(kMostDetour, position + 1) + 1);
  for (Index i = 0, least = position + 1 - detour.length; i < detour.length; least = detour.places[i++] + 1) {
    check_indices("place", detour.places + i, 1, places, least);
  }
}

// With `history`, a row uses every block up to its own.
void check_rows(const Rows& rows, Index count, const Cache& cache, bool history) {
  check_indices("sequence", rows.sequences, count, rows.table_count);
  check_indices("position", rows.positions, count, rows.table_width * cache.block_size);
  for (Index row = 0; rows.detours && row < count; ++row) {
    check_detour(rows.detours[row], rows.positions[row], rows.table_width * cache.block_size);
  }
  for (Index row = 0; row < count; ++row) {
    bool covered_by_next = row + 1 < count && rows.sequences[row + 1] == rows.sequences[row] &&
                           own_place(rows, row + 1) >= own_place(rows, row);
    Index last = own_place(rows, row) / cache.block_size, first = history && !covered_by_next ? 0 : last;
    check_indices("block", rows.tables + rows.sequences[row] * rows.table_width + first, last - first + 1,
                  cache.blocks);
  }
}

// A row's parent is in its run or is the state before it, is not left out, and does not come before a save.
void check_skips(const Runs& runs, Run run) {
  for (Index row = run.first, earliest = row - 1; row < run.first + run.rows; ++row) {
    check_indices("skip", runs.skips + row, 1, row - earliest, kNone);
    if (runs.skips[row] == kNone) continue;
    Index parent = row - 1 - runs.skips[row];
    if (parent >= run.first && runs.skips[parent] == kNone) {
      throw std::out_of_range("row " + std::to_string(row) + " continues one that is left out");
    }
    if (std::max(runs.saves[row * kSavesPerRow], runs.saves[row * kSavesPerRow + 1]) != kNone) earliest = row;
  }
}

// Nothing of an empty run is read, and nothing of a row that is in no run.
void check_runs(const Runs& runs, Index rows, Index slots) {
  std::vector<bool> taken(rows);
  for (const Run* run = runs.table; run < runs.table + runs.count; ++run) {
    if (run->rows == 0) continue;
    check_indices("first row", &run->first, 1, rows);
    check_indices("run length", &run->rows, 1, rows - run->first + 1);
    check_indices("slot", &run->source, 1, slots, kNone);
    check_indices("slot", runs.saves + Index(run->first) * kSavesPerRow, Index(run->rows) * kSavesPerRow, slots, kNone);
    for (Index row = run->first; row < run->first + run->rows; taken[row++] = true) {
      if (taken[row]) throw std::out_of_range("row " + std::to_string(row) + " is in two runs");
    }
    if (runs.skips) check_skips(runs, *run);
  }
}

struct Runner {
  const KernelSet& kernels;
  Threads& threads;

  void operator()(const RmsNorm& op) const { kernels.rms_norm(op, threads); }
  void operator()(const Linear& op) const { kernels.linear(op, threads); }
  void operator()(const Glu& op) const { kernels.glu(op, threads); }
  void operator()(const MixExperts& op) const { kernels.mix_experts(op, threads); }
  void operator()(const Scale& op) const { kernels.scale(op, threads); }
  void operator()(const SoftCap& op) const { kernels.soft_cap(op, threads); }
  void operator()(const AddUp& op) const { add_up(op); }
  void operator()(const Gather& op) const { gather(op); }

  void operator()(const Embed& op) const {
    check_indices("token", op.tokens, op.out.rows, op.table.outputs);
    kernels.embed(op, threads);
  }

  void operator()(const Rotate& op) const {
    check_indices("position", op.positions, op.x.rows, op.cos_sin.rows);
    kernels.rotate(op, threads);
  }

  void operator()(const Store& op) const {
    check_rows(op.rows, op.keys.rows, op.cache, false);
    kernels.store(op, threads);
  }

  void operator()(Move op) const {
    op.count = std::find(op.sources, op.sources + op.count, kNone) - op.sources;
    check_indices("slot", op.sources, op.count, op.cache.blocks * op.cache.block_size);
    check_indices("slot", op.targets, op.count, op.cache.blocks * op.cache.block_size);
    kernels.move(op, threads);
  }

  void operator()(const Attend& op) const {
    check_rows(op.rows, op.queries.rows, op.cache, true);
    kernels.attend(op, threads);
  }

  void operator()(const Convolve& op) const {
    check_runs(op.runs, op.x.rows, op.slots);
    kernels.convolve(op, threads);
  }

  void operator()(const DeltaRule& op) const {
    check_runs(op.runs, op.values.rows, op.slots);
    kernels.delta_rule(op, threads);
  }

  void operator()(const TakeRows& op) const {
    check_indices("row", op.index, op.out.rows, op.x.rows);
    kernels.take_rows(op, threads);
  }

  void operator()(const PutRows& op) const {
    check_indices("row", op.index, op.x.rows, op.out.rows, kNone);
    kernels.put_rows(op, threads);
  }
};

const Matrix* matrix_after(const Program& program, size_t at) {
  while (++at < program.size()) {
    if (const Linear* linear = std::get_if<Linear>(&program[at])) return &linear->matrix;
  }
  return nullptr;
}

}  // namespace

void run(const Program& program, const KernelSet& kernels, Pool& pool) {
  for (size_t at = 0; at < program.size(); ++at) {
    pool.expect(matrix_after(program, at));
    std::visit(Runner{kernels, pool}, program[at]);
  }
}

}  // namespace forerun
