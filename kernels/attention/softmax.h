// A softmax that is taken a few scores at a time, for every back end. Scores are in units of ln 2.
// Nothing here computes with an infinity, which a shader's compiler may assume never happens.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {
namespace attention {

// The weight of a score is 2^(score - running_max), and `total` is the sum of the weights so far.
struct Softmax {
  float running_max;
  float total;
};

// The running maximum before any score. A hidden key's score is so far below it that its weight is
// zero.
MF_FUNC float lowest_max() { return -1e38f; }
MF_FUNC float hidden_score() { return -2e38f; }

// Makes `softmax` that of its own scores and of `other`'s. Sums that go with the two have to be
// multiplied by these factors.
struct Rescales {
  float own;
  float other;
};

MF_FUNC Rescales merge(MF_THREAD Softmax& softmax, Softmax other) {
  const float running_max = Scalar::max(softmax.running_max, other.running_max);
  const Rescales rescales = {
      Scalar::exp2(softmax.running_max - running_max),
      Scalar::exp2(other.running_max - running_max)};
  softmax.running_max = running_max;
  softmax.total = Scalar::fma(softmax.total, rescales.own, other.total * rescales.other);
  return rescales;
}

// Another call's result counts as one score with that value. Its lse is -inf if it saw no key.
MF_FUNC Softmax softmax_of_prior(float lse) {
  const bool has_keys = Scalar::as_bits(lse) != 0xff800000u;
  const Softmax softmax = {has_keys ? lse * 1.44269504f : lowest_max(), has_keys ? 1.0f : 0.0f};
  return softmax;
}

// What a head's sums are multiplied by to give its output, and its lse.
struct Ending {
  float factor;
  float lse;
};

MF_FUNC Ending finish(Softmax softmax, bool has_sink, float sink) {
  if (softmax.total == 0.0f) {
    const Ending nothing = {0.0f, has_sink ? sink : Scalar::as_float(0xff800000u)};
    return nothing;
  }
  const Softmax alone = {sink * 1.44269504f, 1.0f};
  const float rescale = has_sink ? merge(softmax, alone).own : 1.0f;
  const Ending ending = {
      rescale / softmax.total, (softmax.running_max + Scalar::log2(softmax.total)) * 0.693147182f};
  return ending;
}

}  // namespace attention
}  // namespace mlx_fused
