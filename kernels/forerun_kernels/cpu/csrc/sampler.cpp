#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

namespace forerun {
namespace {

constexpr double kMaxMargin = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
// The bar to enter the race rises after each heat of this many tokens.
constexpr Index kHeatTokens = 256;
// Selecting among this many costs about as much as one more pass over a large vocabulary.
constexpr size_t kFewCandidates = 1024;

struct Candidate {
  float logit, weight;
};

double noise(uint64_t key, uint64_t token) { return -std::log(-std::log((noise_bits(key, token) + 0.5) * 0x1p-32)); }

// The least finite float that is no less than `largest + shift`.
float floor_at(float largest, double shift) {
  float floor = std::max<double>(largest + shift, kLowest);
  return double(floor) - largest < shift ? std::nextafter(floor, kInfinity) : floor;
}

// The least logit whose strictly likelier candidates weigh less than `budget`: a selection, in linear time.
float least_within(std::span<Candidate> candidates, double budget) {
  while (candidates.size() > 1) {
    size_t half = candidates.size() / 2;
    std::ranges::nth_element(candidates, candidates.begin() + half, std::greater{}, &Candidate::logit);
    double likelier = 0;
    for (const Candidate& candidate : candidates.first(half)) likelier += candidate.weight;
    if (likelier < budget) {
      budget -= likelier;
      candidates = candidates.subspan(half);
    } else {
      candidates = candidates.first(half);
    }
  }
  return candidates.front().logit;
}

// Samples one row. Each filter keeps the logits from some value up, its floor, so nothing needs sorting.
class RowSampler {
 public:
  static Index scratch_bytes(Index width) { return width * (sizeof(Candidate) + 2 * sizeof(float) + sizeof(int32_t)); }

  RowSampler(const KernelSet& kernels, std::span<const float> raw, const SampleRow& row, char* scratch)
      : kernels_(kernels),
        raw_(raw),
        row_(row),
        adjusted_(reinterpret_cast<float*>(scratch)),
        maxima_(adjusted_ + raw.size()),
        tokens_(reinterpret_cast<int32_t*>(maxima_ + raw.size())),
        candidates_(reinterpret_cast<Candidate*>(tokens_ + raw.size())) {}

  void run(Sampled& result) {
    float raw_largest = kernels_.largest(raw_.data(), raw_.size());
    if (!std::isfinite(raw_largest)) return;
    if (row_.given != kNoToken) {
      result.token = row_.given;
    } else {
      std::span<const float> logits = adjust();
      bool raw = logits.data() == raw_.data() && logits.size() == raw_.size();
      float largest = raw ? raw_largest : kernels_.largest(logits.data(), logits.size());
      if (std::isfinite(largest)) race(logits, largest, filter(logits, largest), result);
    }
    if (result.token != kNoToken && row_.logprobs != kNoLogprobs) report(raw_largest, result);
  }

 private:
  std::span<const float> adjust() {
    Adjustments rule = row_.adjustments;
    if (!rule.bias && !rule.history && !rule.mask) return raw_.first(rule.vocab);
    if (rule.history && !row_.pending.empty()) {
      std::copy_n(rule.history, rule.vocab, tokens_);
      for (Index token : row_.pending) tokens_[token] += 2;
      rule.history = tokens_;
    }
    kernels_.adjust(raw_.data(), rule, adjusted_);
    return {adjusted_, size_t(rule.vocab)};
  }

  std::span<int32_t> collect(std::span<const float> logits, float floor) {
    return {tokens_, size_t(kernels_.collect(logits.data(), logits.size(), floor, tokens_))};
  }

  // The k-th largest of the maxima of disjoint classes is at most the k-th largest logit, and seldom far below.
  float near_kth_largest(std::span<const float> logits, Index k) {
    Index classes = (k + 15) / 16 * 64;
    if (classes > std::ssize(logits)) return -kInfinity;
    kernels_.class_maxima(logits.data(), logits.size(), classes, maxima_);
    std::nth_element(maxima_, maxima_ + k - 1, maxima_ + classes, std::greater{});
    return maxima_[k - 1];
  }

  float top_k_floor(std::span<const float> logits) {
    size_t count = 0;
    for (int32_t token : collect(logits, std::max(near_kth_largest(logits, row_.top_k), kLowest))) {
      candidates_[count++] = {logits[token], 1};
    }
    return least_within({candidates_, count}, row_.top_k);
  }

  float top_p_floor(std::span<const float> logits, float largest, float floor) {
    float sharpness = std::clamp(1 / row_.temperature, 1e-37, 1e37);
    auto mass_from = [&](float least) {
      return kernels_.mass(logits.data(), logits.size(), least, largest, sharpness);
    };
    double total = mass_from(floor), budget = row_.top_p * total;
    // Tokens this unlikely hold less than 1 - top_p between them, even if all are.
    double hopeless = (1 - row_.top_p) * total / (2 * logits.size());
    floor = std::max(floor, floor_at(largest, row_.temperature * std::log(hopeless)));
    std::span<int32_t> tokens = collect(logits, floor);

    // A flat distribution leaves many tokens. Bisection settles most: those from `ceiling` up are kept.
    float ceiling = kInfinity;
    double kept = 0;
    for (size_t open = tokens.size(); open > kFewCandidates; open /= 2) {
      float middle = std::midpoint(floor, std::min(ceiling, largest));
      if (double mass = mass_from(middle); mass < budget) {
        ceiling = middle;
        kept = mass;
      } else {
        floor = middle;
      }
    }
    size_t count = 0;
    for (int32_t token : tokens) {
      float logit = logits[token];
      if ((logit >= floor) & (logit < ceiling)) candidates_[count++] = {logit, std::exp((logit - largest) * sharpness)};
    }
    return count > 0 ? least_within({candidates_, count}, budget - kept) : ceiling;
  }

  float filter(std::span<const float> logits, float largest) {
    float floor = kLowest;
    if (row_.temperature == 0) return floor;
    if (row_.top_k > 0 && row_.top_k < std::ssize(logits)) floor = top_k_floor(logits);
    if (row_.top_p < 1) floor = top_p_floor(logits, largest, floor);
    if (row_.min_p > 0) floor = std::max(floor, floor_at(largest, row_.temperature * std::log(row_.min_p)));
    return floor;
  }

  // Scores exactly only the tokens that may be first or second, by a bound that errs towards letting them in.
  void race(std::span<const float> logits, float largest, float floor, Sampled& result) {
    constexpr double kLeastNoise = -3.2;
    double temperature = row_.temperature, best = -kInfinity, second = -kInfinity;
    float rough_temperature = temperature > 0 ? std::max(temperature, 1e-30) : 0;
    for (Index begin = 0; begin < std::ssize(logits); begin += kHeatTokens) {
      double bar = std::max(second, std::max(best, kLeastNoise * temperature) - kMaxMargin);
      Index end = std::min(begin + kHeatTokens, std::ssize(logits));
      Heat heat{
          logits.data(), begin, end, floor, largest, rough_temperature, row_.key, float(bar - 1e-5 * std::abs(bar))};
      for (int32_t token : std::span(tokens_, kernels_.contenders(heat, tokens_))) {
        double score = double(logits[token]) - largest;
        if (temperature > 0) score += temperature * noise(row_.key, token);
        if (score > best) result.token = token;
        second = std::max(second, std::min(score, best));
        best = std::max(best, score);
      }
    }
    result.margin = std::min(best - second, kMaxMargin);
  }

  void report(float largest, Sampled& result) {
    double log_total = std::log(kernels_.mass(raw_.data(), raw_.size(), kLowest, largest, 1));
    auto logprob = [&](Index token) { return double(raw_[token]) - largest - log_total; };
    result.logprob = logprob(result.token);
    if (result.top.empty()) return;
    std::span<int32_t> tokens = collect(raw_, near_kth_largest(raw_, result.top.size()));
    auto rank = [&](int32_t token) { return std::tuple(-raw_[token], token); };
    std::ranges::partial_sort(tokens, tokens.begin() + result.top.size(), {}, rank);
    for (size_t i = 0; i < result.top.size(); ++i) result.top[i] = {tokens[i], logprob(tokens[i])};
  }

  const KernelSet& kernels_;
  const std::span<const float> raw_;
  const SampleRow& row_;
  float* const adjusted_;
  float* const maxima_;
  int32_t* const tokens_;
  Candidate* const candidates_;
};

}  // namespace

std::vector<Sampled> sample(const KernelSet& kernels, const View& logits, std::span<const SampleRow> rows,
                            Threads& threads) {
  // A task must not throw, so everything is allocated here.
  std::vector<Sampled> results(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) results[i].top.resize(std::clamp<Index>(rows[i].logprobs, 0, logits.width));
  threads.reserve_own_scratch(RowSampler::scratch_bytes(logits.width));
  auto sample_row = [&](Index row, int thread) {
    std::span<const float> raw(logits.data + row * logits.stride, logits.width);
    RowSampler(kernels, raw, rows[row], threads.own_scratch(thread)).run(results[row]);
    if (results[row].token == kNoToken) results[row] = {};
  };
  in_parallel(threads, rows.size(), sample_row);
  return results;
}

}  // namespace forerun
