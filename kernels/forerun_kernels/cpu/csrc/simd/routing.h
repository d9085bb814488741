// Which experts a row goes to, and the batch's rows sorted by expert.
#pragma once

#include "linear.h"
#include "logits.h"

namespace forerun {
namespace {

// One of a row's experts.
struct Choice {
  int32_t expert;
  int32_t place;  // among all the batch's choices, once they are sorted by expert
  float weight;
};

// Adjacent places that go to one expert.
struct Band {
  Index expert, first, rows;
};

// An integer that orders logits, with NaN below all others and the two zeros equal.
FORERUN_INLINE int32_t rank_of(float logit) {
  int32_t bits = load<int32_t>(&logit), size = bits & 0x7FFFFFFF;
  return logit != logit ? INT32_MIN : bits < 0 ? -size : size;
}

// Fills in the experts and weights of `top_k` choices, the largest logit first.
void route(const float* logits, Index experts, const Routing& routing, Choice* chosen) {
  const Index top_k = routing.top_k;
  int32_t bar = 0;
  for (Index expert = 0; expert < experts; ++expert) {
    int32_t rank = rank_of(logits[expert]);
    if (expert >= top_k && rank <= bar) continue;
    Index last = min(expert, top_k - 1), at = last;
    for (; at > 0 && rank_of(logits[chosen[at - 1].expert]) < rank; --at) chosen[at].expert = chosen[at - 1].expert;
    chosen[at].expert = expert;
    bar = rank_of(logits[chosen[last].expert]);
  }
  float top = logits[chosen->expert], total = 0;
  for (Choice* choice = chosen; choice < chosen + top_k; ++choice) {
    total += choice->weight = exp(splat(logits[choice->expert] - top))[0];
  }
  if (!routing.renormalize) {
    Floats sum{};
    for (Index i = 0; i < experts; i += kLanes) sum += exp(load_logits(logits, i, experts) - top);
    total = sum_of(sum);
  }
  for (Choice* choice = chosen; choice < chosen + top_k; ++choice) {
    choice->weight = choice->weight / total * (routing.scales ? routing.scales[choice->expert] : 1);
  }
}

constexpr Index most_bands(Index choices, Index experts) { return experts + choices / kBandRows; }

// A counting sort. It gives every choice its place and every place its row, and returns the number of bands.
// `cursors` is scratch memory, with a number for each expert.
Index sort_by_expert(const MixExperts& op, Choice* choices, int32_t* cursors, int32_t* rows, Band* bands) {
  Index count = 0;
  memset(cursors, 0, op.experts.count * sizeof *cursors);
  for (Index i = 0; i < op.x.rows * op.routing.top_k; ++i) ++cursors[choices[i].expert];
  for (Index expert = 0, first = 0; expert < op.experts.count; ++expert) {
    Index size = cursors[expert];
    if (size == 0) continue;
    Pieces pieces(size, kBandRows);
    for (Index i = 0; i < pieces.count; ++i) bands[count++] = {expert, first + pieces.begin(i), pieces.size(i)};
    cursors[expert] = first;
    first += size;
  }
  for (Index row = 0; row < op.x.rows; ++row) {
    for (Index k = 0; k < op.routing.top_k; ++k, ++choices) rows[choices->place = cursors[choices->expert]++] = row;
  }
  return count;
}

}  // namespace
}  // namespace forerun
