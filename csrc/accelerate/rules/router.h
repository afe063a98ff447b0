// Reads a router out of the experts' indices and weights.
#pragma once

#include "csrc/accelerate/rules/formulas.h"
#include "csrc/ops/router/op.h"

namespace mlx_fused {

// Its arrays may have any shape.
class RouterMatch {
 public:
  router::Inputs inputs = {};
  router::Settings settings = {};
  size_t experts = 0;

  // The two terms are wholes of `top_k` elements for each token.
  bool read(const Term& indices, const Term& weights, size_t tokens, size_t top_k) {
    indices_ = indices;
    tokens_ = tokens;
    settings.top_k = uint32_t(top_k);
    settings.groups = settings.top_groups = settings.group_top = 1;
    settings.scale = 1;
    return read_weights(weights) && read_choice() && read_score();
  }

 private:
  size_t pairs() const { return tokens_ * settings.top_k; }

  static bool has_rows_of(const Term& x, size_t size) {
    return x.node().ndim() > 0 && size_t(x.node().inputs()[0].shape(-1)) == size;
  }

  // Scales, a division by the sum or a softmax, and what those are taken from.
  bool read_weights(Term x) {
    Term scales;
    const bool has_scales = x.is_either_way("Multiply", [&](const Term& rest, const Term& factors) {
      const auto taken = match_rows_taken(factors, pairs(), 1);
      return taken && factors.spans(pairs()) && taken->second == indices_ &&
          (scales = taken->first, x = rest, true);
    });
    x = x.without("Multiply", settings.scale);
    if (x.is("Divide")) {
      const Term sum = x[1].without("Maximum", settings.least_sum).without("Add", settings.eps);
      x = x[0];
      settings.normalize = settings.top_k == 1
          ? sum == x
          : is_reduced(sum, "Sum", -1) && sum.spans(tokens_, settings.top_k) &&
              has_rows_of(sum, settings.top_k) && sum.input(0) == x;
      if (!settings.normalize) {
        return false;
      }
    } else if (x.is("Softmax") && x.spans(pairs()) && has_rows_of(x, settings.top_k)) {
      // That is the softmax of all, normalised.
      is_softmax_last_ = true;
      settings.normalize = true;
      x = x.input(0);
    }
    if (!x.is("GatherAxis") || !x.spans(pairs()) || x.input(1) != indices_ ||
        x.state<mx::GatherAxis>() != int(x.node().ndim()) - 1 ||
        size_t(x.node().shape(-1)) != settings.top_k) {
      return false;
    }
    experts = x.node().inputs()[0].shape(-1);
    score_ = x.input(0);
    inputs[router::kExpertScale] = scales.array(experts);
    return !has_scales || inputs[router::kExpertScale];
  }

  // What is partitioned, if `x` is its first or last `count` along an axis of `size`.
  static Term partitioned(
      const Term& x, std::string_view name, int axis, int count, int size, bool are_last) {
    // MLX makes no node for a slice of everything.
    const bool is_cut = start_of_cut(x, axis) == (are_last ? size - count : 0);
    const Term all = is_cut ? x.input(0) : count == size ? x : Term();
    if (!all.is(name) || int(x.node().ndim()) < -axis || x.node().shape(axis) != count ||
        all.node().shape() != x.node().inputs()[0].shape()) {
      return {};
    }
    const auto [kth, own_axis] =
        name == "Partition" ? all.state<mx::Partition>() : all.state<mx::ArgPartition>();
    const bool is_right = own_axis == int(all.node().ndim()) + axis &&
        all.node().shape(axis) == size && kth == (are_last ? size - count : count - 1);
    return is_right ? all.input(0) : Term();
  }

  bool read_choice() {
    const int count = int(settings.top_k), size = int(experts);
    const Term negated = partitioned(indices_, "ArgPartition", -1, count, size, false);
    settings.later_wins = !negated.is("Negative");
    settings.nan_loses = !settings.later_wins;  // MLX sorts NaN last.
    Term key = settings.later_wins ? partitioned(indices_, "ArgPartition", -1, count, size, true)
                                   : negated[0];
    if (key.is("ScatterAxis") && key.spans(tokens_ * experts)) {
      if (!read_groups(key)) {
        return false;
      }
      key = key.input(0);
    }
    return key == score_ || key.is_either_way("Add", [&](const Term& score, const Term& bias) {
      return score == score_ && (inputs[router::kBias] = bias.array(experts));
    });
  }

  // The scores of the worst groups are overwritten with a constant.
  bool read_groups(const Term& scatter) {
    const mx::array &grouped = scatter.node(), &places = grouped.inputs()[1];
    const int axis = scatter.state<mx::ScatterAxis>().second;
    if (axis != int(grouped.ndim()) - 2 ||
        size_t(grouped.shape(-2)) * grouped.shape(-1) != experts) {
      return false;
    }
    const int groups = grouped.shape(-2), size = grouped.shape(-1), dropped = places.shape(-2);
    if (dropped == 0) {
      return true;
    }
    const Term worst = scatter.input(1);
    const std::optional<double> fill = scatter.input(2).constant();
    if (!fill || !worst.is("Slice") || !worst.spans(tokens_ * dropped, size) ||
        worst.node().shape(-1) != 1) {
      return false;
    }
    const Term rank = partitioned(worst, "ArgPartition", -2, dropped, groups, false);
    const bool is_sum = is_reduced(rank, "Sum", -1);
    if (!(is_sum || is_reduced(rank, "Max", -1)) || !rank.spans(tokens_ * groups) ||
        !has_rows_of(rank, is_sum ? 2 : size)) {
      return false;
    }
    Term scores = rank.input(0);
    if (is_sum && size != 2) {
      scores = scores.spans(tokens_ * groups * 2)
          ? partitioned(scores, "Partition", -1, 2, size, true)
          : Term();
    }
    settings.groups = groups;
    settings.top_groups = groups - dropped;
    settings.group_top = 1 + is_sum;
    settings.dropped_score = float(*fill);
    return scores == scatter.input(0);
  }

  bool read_score() {
    const size_t all = tokens_ * experts;
    Term logits;
    if (is_softmax_last_) {
      logits = inputs[router::kBias] || settings.groups > 1 ? Term() : score_;
    } else if (score_.is("Softmax")) {
      logits = score_.spans(all) && has_rows_of(score_, experts) ? score_.input(0) : Term();
    } else if (score_.is("Sqrt")) {
      settings.score = router::kSqrtSoftplus;
      logits = softplus_of(score_[0]);
    } else {
      settings.score = router::kSigmoid;
      logits = sigmoid_of(score_);
    }
    // A quantized linear layer adds its bias in a launch of its own.
    const bool has_bias = logits.is_either_way("Add", [&](const Term& product, const Term& bias) {
      inputs[router::kLogits] = product.array(all);
      inputs[router::kLogitBias] = bias.array(experts);
      return inputs[router::kLogits] && inputs[router::kLogitBias];
    });
    if (!has_bias) {
      inputs[router::kLogits] = logits.array(all);
      inputs[router::kLogitBias] = nullptr;
    }
    return inputs[router::kLogits];
  }

  Term indices_, score_;
  size_t tokens_ = 0;
  bool is_softmax_last_ = false;
};

}  // namespace mlx_fused
