// The router on the CPU.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/router/scores.h"

namespace mlx_fused::router {
namespace {

using namespace cpu;

// Finds the best of `count` keys and takes it out of the contest. The keys are followed by zeros,
// up to a whole vector.
uint32_t take_best(uint32_t* keys, uint32_t count, bool later_wins) {
  Words most = {};
  for (uint32_t i = 0; i < count; i += kLanes) {
    const Words some = read<Words>(keys + i);
    most = some > most ? some : most;
  }
  uint32_t best = 0;
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    best = larger(best, most[lane]);
  }
  uint32_t at = later_wins ? count - 1 : 0;
  while (keys[at] != best) {
    at = later_wins ? at - 1 : at + 1;
  }
  keys[at] = 0;
  return at;
}

Softmax softmax_of(const float* logits, uint32_t experts) {
  uint32_t key = 0;
  for (uint32_t e = 0; e < experts; ++e) {
    key = larger(key, key_of(logits[e]));
  }
  double total = 0;
  for (uint32_t e = 0; e < experts; ++e) {
    total += exponential(logits[e] - float_of(key));
  }
  return {float_of(key), float(total)};
}

void drop_groups(const Args& a, uint32_t* keys) {
  const Settings& s = a.settings;
  uint32_t ranks[kMaxGroups] = {};
  for (uint32_t group = 0; group < s.groups; ++group) {
    ranks[group] = group_key(a, keys, group);
  }
  for (uint32_t place = 0; place < s.top_groups; ++place) {
    take_best(ranks, s.groups, true);
  }
  for (uint32_t e = 0; e < a.experts; ++e) {
    keys[e] = ranks[e / (a.experts / s.groups)] ? key_of(s.dropped_score) : keys[e];
  }
}

void route(const Buffers& b, const Args& a, uint32_t begin, uint32_t end) {
  const Settings& s = a.settings;
  const Scratch<float> logits(a.experts);
  const Scratch<uint32_t> keys(a.experts);
  write(&keys[a.experts], Words{});
  for (uint32_t token = begin; token < end; ++token) {
    const int64_t row = offset_of(a.tokens, kLogits, token);
    for (uint32_t e = 0; e < a.experts; ++e) {
      logits[e] = logit_of(b, a, row, e);
    }
    const Softmax softmax = s.score == kSoftmax ? softmax_of(logits.data(), a.experts) : Softmax{};
    for (uint32_t e = 0; e < a.experts; ++e) {
      keys[e] = expert_key(a, logits[e], bias_of(b, a, e), softmax);
    }
    if (s.groups > 1) {
      drop_groups(a, keys.data());
    }
    for (uint32_t e = 0; e < a.experts; ++e) {
      keys[e] = final_key(a, keys[e]);
    }
    uint32_t* indices = b.indices + int64_t(token) * s.top_k;
    float* weights = b.weights + int64_t(token) * s.top_k;
    double sum = 0;
    for (uint32_t place = 0; place < s.top_k; ++place) {
      indices[place] = take_best(keys.data(), a.experts, s.later_wins);
      sum += weights[place] = score_of(a, logits[indices[place]], softmax);
    }
    for (uint32_t place = 0; place < s.top_k; ++place) {
      weights[place] = weight_of(b, a, indices[place], weights[place], float(sum));
    }
  }
}

}  // namespace
}  // namespace mlx_fused::router
