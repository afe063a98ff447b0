// From a logit to a score, a key to rank by and a weight, for every back end.
#pragma once

#include "kernels/common/activations.h"
#include "kernels/router/args.h"

namespace mlx_fused {
namespace router {

// An integer above zero that orders as the floats do. NaN is the largest.
MF_FUNC uint32_t key_of(float x) {
  const uint32_t bits = x == 0.0f ? 0 : Scalar::as_bits(x);
  return is_nan(x) ? 0xffffffffu : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// What a key competes with, once the groups are chosen.
MF_FUNC uint32_t final_key(const MF_CONSTANT Args& a, uint32_t key) {
  return key == 0xffffffffu && a.settings.nan_loses ? 1 : key;
}

MF_FUNC float float_of(uint32_t key) {
  return Scalar::as_float(key >> 31 ? key & 0x7fffffffu : ~key);
}

// Among equal keys the highest of these wins. It is its own inverse.
MF_FUNC uint32_t precedence(const MF_CONSTANT Args& a, uint32_t expert) {
  return a.settings.later_wins ? expert : kMaxExperts - 1 - expert;
}

MF_FUNC float logit_of(Buffers b, const MF_CONSTANT Args& a, int64_t row, uint32_t expert) {
  return read_float(b.logits, a.logits.type, row + expert * a.logits.stride) +
      read_float(b.logit_bias, a.logit_bias.type, expert * a.logit_bias.stride);
}

MF_FUNC float bias_of(Buffers b, const MF_CONSTANT Args& a, uint32_t expert) {
  return read_float(b.bias, a.bias.type, expert * a.bias.stride);
}

// A token's largest logit, and the sum of e^(logit - largest).
struct Softmax {
  float largest;
  float total;
};

MF_FUNC float score_of(const MF_CONSTANT Args& a, float logit, Softmax softmax) {
  if (a.settings.score == kSoftmax) {
    return exponential(logit - softmax.largest) / softmax.total;
  }
  return a.settings.score == kSigmoid ? sigmoid(logit) : Scalar::sqrt(softplus(logit));
}

// A softmax rises with the logits, which do not underflow. So those are ranked where they can be.
MF_FUNC uint32_t expert_key(const MF_CONSTANT Args& a, float logit, float bias, Softmax softmax) {
  const bool by_logit =
      a.settings.score == kSoftmax && a.bias.type == kNoFloats && a.settings.groups == 1;
  return key_of(by_logit ? logit : score_of(a, logit, softmax) + bias);
}

// `keys` has those of all of a token's experts. Of two equal groups the later is kept, as in
// mlx-lm.
MF_FUNC uint32_t
group_key(const MF_CONSTANT Args& a, const MF_SHARED uint32_t* keys, uint32_t group) {
  const uint32_t size = a.experts / a.settings.groups;
  uint32_t first = 0;
  uint32_t second = 0;
  for (uint32_t i = group * size; i < (group + 1) * size; ++i) {
    second = larger(second, smaller(first, keys[i]));
    first = larger(first, keys[i]);
  }
  return a.settings.group_top == 1 ? first : key_of(float_of(first) + float_of(second));
}

// `sum` is that of the chosen scores.
MF_FUNC float weight_of(
    Buffers b, const MF_CONSTANT Args& a, uint32_t expert, float score, float sum) {
  const float total = sum + a.settings.eps;
  const float bounded = total < a.settings.least_sum ? a.settings.least_sum : total;
  return (a.settings.normalize ? score / bounded : score) * a.settings.scale *
      read_float(b.expert_scale, a.expert_scale.type, expert * a.expert_scale.stride, 1.0f);
}

}  // namespace router
}  // namespace mlx_fused
