// The sampler's passes over a whole vocabulary.
#pragma once

#include "exp.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats load_logits(const float* logits, Index at, Index count) {
  return load(logits + at, count - at, splat(-kInfinity));
}

FORERUN_INLINE int32_t* append_lanes(int32_t* tokens, Index first, unsigned lanes) {
  for (; lanes; lanes &= lanes - 1) *tokens++ = first + __builtin_ctz(lanes);
  return tokens;
}

// NaN if any logit is.
float largest(const float* logits, Index count) {
  Floats top = splat(-kInfinity);
  Words sizes{};
  for (Index i = 0; i < count; i += kLanes) {
    Floats x = load_logits(logits, i, count);
    top = max(x, top);
    sizes = max(Words(magnitude(x)), sizes);
  }
  return set_lanes(sizes > Words(splat(kInfinity))) ? __builtin_nanf("") : max_of(top);
}

FORERUN_INLINE Floats penalize(Floats x, Ints history, const Adjustments& rule) {
  if (!set_lanes(history > 0)) return x;
  x = history > 0 ? (x > 0 ? x / rule.repetition_penalty : x * rule.repetition_penalty) : x;
  return history > 1 ? x - (rule.presence_penalty + convert<Floats>(history >> 1) * rule.frequency_penalty) : x;
}

// A dropped token gets -inf. An extreme penalty can overflow, and inf - inf would spoil every score.
void adjust(const float* logits, const Adjustments& adjustments, float* out) {
  const Adjustments rule = adjustments;
  const Words lane_bits = (Words{} + 1) << Words(lane_numbers());
  for (Index i = 0; i < rule.vocab; i += kLanes) {
    Index left = rule.vocab - i;
    Floats x = load(logits + i, left);
    if (rule.bias) x += load(rule.bias + i, left);
    if (rule.history) x = penalize(x, load<Ints>(rule.history + i, left), rule);
    if (rule.mask) x = (lane_bits & uint32_t(rule.mask[i / 32]) >> i % 32) != 0 ? x : splat(-kInfinity);
    save(out + i, min(splat(__FLT_MAX__), x), left);
  }
}

// out[c] is the largest logit whose token is c modulo `classes`, a multiple of kLanes.
void class_maxima(const float* logits, Index count, Index classes, float* out) {
  for (Index c = 0; c < classes; c += kLanes) save(out + c, splat(-kInfinity));
  for (Index start = 0; start < count; start += classes) {
    for (Index c = 0; c < classes; c += kLanes)
      save(out + c, max(load_logits(logits, start + c, count), load(out + c)));
  }
}

// The sum of exp((logit - largest) * sharpness) over the logits from `floor` up.
double mass(const float* logits, Index count, float floor, float largest, float sharpness) {
  constexpr Index kFloatTerms = 16 * kLanes;
  double total = 0;
  for (Index start = 0; start < count; start += kFloatTerms) {
    Floats sum{};
    for (Index i = start; i < min(count, start + kFloatTerms); i += kLanes) {
      Floats x = load_logits(logits, i, count);
      sum += x >= floor ? exp((x - largest) * sharpness) : Floats{};
    }
    total += sum_of(sum);
  }
  return total;
}

// The tokens whose logit is `floor` or more, in order. Returns how many.
Index collect(const float* logits, Index count, float floor, int32_t* tokens) {
  int32_t* end = tokens;
  for (Index i = 0; i < count; i += kLanes) {
    end = append_lanes(end, i, set_lanes(load(logits + i, count - i, splat(__builtin_nanf(""))) >= floor));
  }
  return end - tokens;
}

// No less than each token's noise: -log(-log(u)) <= -log(1 - u), and a float's bits read as an integer are at most
// its logarithm.
FORERUN_INLINE Floats noise_bound(uint64_t key, Index first) {
  auto tokens = convert<Vector<uint64_t>>(lane_numbers()) + uint64_t(first);
  Floats rest = convert<Floats>(Ints(~convert<Words>(noise_bits(key, tokens)) >> 1)) + 0.25f;
  return (127 + 31.02f - convert<Floats>(Ints(rest)) * 0x1p-23f) * 0.6931472f;
}

// The surviving tokens whose score may reach the bar, in order. Returns how many.
Index contenders(const Heat& heat, int32_t* tokens) {
  constexpr float kMostNoise = 23;
  int32_t* end = tokens;
  for (Index i = heat.begin; i < heat.end; i += kLanes) {
    Floats x = load_logits(heat.logits, i, heat.end), shifted = x - heat.largest;
    unsigned lanes = set_lanes(x >= heat.floor) & set_lanes(shifted + heat.temperature * kMostNoise >= heat.bar);
    if (lanes && heat.temperature > 0)
      lanes &= set_lanes(shifted + heat.temperature * noise_bound(heat.key, i) >= heat.bar);
    end = append_lanes(end, i, lanes);
  }
  return end - tokens;
}

}  // namespace
}  // namespace forerun
