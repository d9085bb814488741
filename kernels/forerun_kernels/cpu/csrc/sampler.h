// The sampler that kernels/forerun_kernels/sampling.py defines.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "operations.h"

namespace forerun {

constexpr Index kNoToken = -1;
constexpr Index kNoLogprobs = -1;

struct SampleRow {
  Adjustments adjustments;
  std::vector<Index> pending;
  double temperature, top_p, min_p;
  Index top_k;
  uint64_t key;
  Index logprobs, given;
};

struct Sampled {
  Index token = kNoToken;
  double margin = 0, logprob = 0;
  std::vector<std::pair<int32_t, double>> top;
};

std::vector<Sampled> sample(const KernelSet& kernels, const View& logits, std::span<const SampleRow> rows,
                            Threads& threads);

}  // namespace forerun
