// The body of the router on Metal and CUDA. A threadgroup has one token.
#pragma once

#include "kernels/common/gpu/device.h"
#include "kernels/router/scores.h"

namespace mlx_fused {
namespace router {

// Every SIMD group works it out for itself, which saves two barriers.
MF_FUNC Softmax softmax_of(const MF_SHARED uint32_t* logits, uint32_t experts, uint32_t lane) {
  uint32_t key = 0;
  for (uint32_t e = lane; e < experts; e += kSimdWidth) {
    key = larger(key, key_of(Scalar::as_float(logits[e])));
  }
  Softmax softmax = {float_of(max_over_simdgroup(key)), 0.0f};
  for (uint32_t e = lane; e < experts; e += kSimdWidth) {
    softmax.total += exponential(Scalar::as_float(logits[e]) - softmax.largest);
  }
  softmax.total = sum_over_simdgroup(softmax.total);
  return softmax;
}

// Bit g says whether group g is kept.
MF_FUNC uint32_t
kept_groups(const MF_CONSTANT Args& a, const MF_SHARED uint32_t* keys, uint32_t lane) {
  uint32_t own = lane < a.settings.groups ? group_key(a, keys, lane) : 0;
  uint32_t kept = 0;
  for (uint32_t place = 0; place < a.settings.top_groups; ++place) {
    const uint32_t best = max_over_simdgroup(own);
    const uint32_t group = max_over_simdgroup(own == best ? lane : 0);
    kept |= 1u << group;
    own = lane == group ? 0 : own;
  }
  return kept;
}

// One SIMD group takes the best expert that is left, top_k times. A lane owns every 32nd key, and
// writes every 32nd result.
MF_FUNC void choose(
    Buffers b,
    const MF_CONSTANT Args& a,
    const MF_SHARED uint32_t* logits,
    MF_SHARED uint32_t* keys,
    Softmax softmax,
    int64_t first,
    uint32_t lane) {
  for (uint32_t place = 0; place < a.settings.top_k; ++place) {
    uint32_t key = 0;
    uint32_t order = 0;
    for (uint32_t e = lane; e < a.experts; e += kSimdWidth) {
      const uint32_t own = final_key(a, keys[e]);
      const bool wins = own > key || (own == key && a.settings.later_wins);
      order = wins ? precedence(a, e) : order;
      key = larger(key, own);
    }
    const uint32_t best = max_over_simdgroup(key);
    const uint32_t expert = precedence(a, max_over_simdgroup(key == best ? order : 0));
    if (expert % kSimdWidth == lane) {
      keys[expert] = 0;
    }
    if (place % kSimdWidth == lane) {
      b.indices[first + place] = expert;
    }
  }

  float sum = 0.0f;
  for (uint32_t place = lane; place < a.settings.top_k; place += kSimdWidth) {
    sum += score_of(a, Scalar::as_float(logits[b.indices[first + place]]), softmax);
  }
  sum = sum_over_simdgroup(sum);
  for (uint32_t place = lane; place < a.settings.top_k; place += kSimdWidth) {
    const uint32_t expert = b.indices[first + place];
    const float score = score_of(a, Scalar::as_float(logits[expert]), softmax);
    b.weights[first + place] = weight_of(b, a, expert, score, sum);
  }
}

// `memory` has two words for each expert.
MF_FUNC void route_thread(
    Buffers b,
    const MF_CONSTANT Args& a,
    uint32_t token,
    uint32_t tid,
    uint32_t threads,
    MF_SHARED uint32_t* memory) {
  MF_SHARED uint32_t* logits = memory;
  MF_SHARED uint32_t* keys = memory + a.experts;
  const uint32_t lane = tid % kSimdWidth;
  const int64_t row = offset_of(a.tokens, kLogits, token);
  for (uint32_t e = tid; e < a.experts; e += threads) {
    logits[e] = Scalar::as_bits(logit_of(b, a, row, e));
    keys[e] = Scalar::as_bits(bias_of(b, a, e));  // Until the score is known.
  }
  synchronize_threadgroup();

  Softmax softmax = {0.0f, 1.0f};
  if (a.settings.score == kSoftmax) {
    softmax = softmax_of(logits, a.experts, lane);
  }
  for (uint32_t e = tid; e < a.experts; e += threads) {
    keys[e] = expert_key(a, Scalar::as_float(logits[e]), Scalar::as_float(keys[e]), softmax);
  }
  synchronize_threadgroup();

  if (a.settings.groups > 1) {
    const uint32_t kept = kept_groups(a, keys, lane);
    synchronize_threadgroup();
    for (uint32_t e = tid; e < a.experts; e += threads) {
      if ((kept >> e / (a.experts / a.settings.groups) & 1) == 0) {
        keys[e] = key_of(a.settings.dropped_score);
      }
    }
    synchronize_threadgroup();
  }
  if (tid < kSimdWidth) {
    choose(b, a, logits, keys, softmax, int64_t(token) * a.settings.top_k, lane);
  }
}

}  // namespace router
}  // namespace mlx_fused
