// Reads MLA out of the arguments of stock attention.
//
// mlx-lm caches a latent and a rotary key for each token. It passes the scores of the rotary keys
// as the mask, and with several new tokens it expands all latents to every head's keys and values.
// The *absorbed* form multiplies the queries and the output by those weights instead.
#pragma once

#include "csrc/mlx_compat/quantized.h"
#include "mlx/utils.h"

namespace mlx_fused {

// It points into the graph.
struct Latent {
  static std::optional<Latent> match(
      const mx::array& q,
      const mx::array& k,
      const mx::array& v,
      const mx::array* mask,
      double scale) {
    Latent found;
    const bool has_rotary_part = mask && mask->dtype() == q.dtype()
        ? found.read_scores(q, k, *mask, scale)
        : found.read_joined(q, k, mask);
    if (!has_rotary_part) {
      return std::nullopt;
    }
    found.latents = &v;
    if (found.keys_->id() != v.id()) {
      found.values_ = &v;
      found.latents = expanded_from(v);
      const mx::array* of_keys = expanded_from(*found.keys_);
      if (!found.latents || !of_keys || of_keys->id() != found.latents->id()) {
        return std::nullopt;
      }
    }
    return found;
  }

  // The queries to multiply by the latents.
  mx::array absorbed(mx::Stream s) const {
    return values_ ? multiply_as(*keys_, *queries_, true, s) : *queries_;
  }

  // The output, from the weighted sums of the latents.
  mx::array expand(const mx::array& sums, mx::Stream s) const {
    return values_ ? multiply_as(*values_, sums, false, s) : sums;
  }

  const mx::array* rotary_queries = nullptr;
  const mx::array* rotary_keys = nullptr;
  const mx::array* latents = nullptr;
  const mx::array* mask = nullptr;  // Null if the scores are not masked.

 private:
  static bool is(const mx::array& x, std::string_view name) {
    return is_pending(x) && x.ndim() == 4 && is_named(x, name);
  }

  // What `x` repeats for every head, or itself.
  static const mx::array& shared_by_heads(const mx::array& x) {
    if (!is(x, "Broadcast")) {
      return x;
    }
    mx::Shape one_head = x.shape();
    one_head[1] = 1;
    return x.inputs()[0].shape() == one_head ? x.inputs()[0] : x;
  }

  static const mx::array* expanded_from(const mx::array& x) {
    const bool is_product = is(x, "Matmul") || (x.ndim() == 4 && is_quantized_product(x));
    return is_product ? &shared_by_heads(x.inputs()[0]) : nullptr;
  }

  // `x` times the weights of `product`, or their transpose.
  static mx::array multiply_as(
      const mx::array& product, const mx::array& x, bool transposes, mx::Stream s) {
    std::vector<mx::array> in = product.inputs();
    if (is_named(product, "Matmul")) {
      return mx::matmul(x, transposes ? mx::swapaxes(in[1], -1, -2, s) : in[1], s);
    }
    in[0] = x;
    return quantized_product_as(product, in, transposes, s);
  }

  // where(mask, (rotary_queries * scale) @ rotary_keys.T, lowest)
  bool read_scores(const mx::array& q, const mx::array& k, const mx::array& given, double scale) {
    static const std::vector kSwapped = {0, 1, 3, 2};
    const mx::array* scores = &given;
    if (is(given, "Select")) {
      const std::vector<mx::array>& in = given.inputs();
      if (broadcast_constant(in[2]) != float(mx::finfo(q.dtype()).min)) {
        return false;
      }
      mask = is(in[0], "Broadcast") ? &in[0].inputs()[0] : &in[0];
      scores = &in[1];
    }
    if (!is(*scores, "Matmul")) {
      return false;
    }
    const mx::array &scaled = scores->inputs()[0], &keys = shared_by_heads(scores->inputs()[1]);
    if (!is(scaled, "Multiply") || !is_pending_transpose(keys, kSwapped) ||
        broadcast_constant(scaled.inputs()[1]) != float_of(mx::array(float(scale), q.dtype()))) {
      return false;
    }
    rotary_queries = &scaled.inputs()[0];
    rotary_keys = &keys.inputs()[0];
    queries_ = &q;
    keys_ = &k;
    return std::equal(q.shape().begin(), q.shape().end() - 1, scaled.shape().begin());
  }

  // Mistral 4 appends the rotary parts to the heads.
  bool read_joined(const mx::array& q, const mx::array& k, const mx::array* given) {
    const auto has_two_parts = [](const mx::array& x) {
      return is(x, "Concatenate") && x.inputs().size() == 2 &&
          x.inputs()[0].shape(3) + x.inputs()[1].shape(3) == x.shape(3);
    };
    if (!has_two_parts(k) || !has_two_parts(q)) {
      return false;
    }
    mask = given;
    queries_ = &q.inputs()[0];
    keys_ = &k.inputs()[0];
    rotary_queries = &q.inputs()[1];
    rotary_keys = &shared_by_heads(k.inputs()[1]);
    return true;
  }

  const mx::array* queries_ = nullptr;
  const mx::array* keys_ = nullptr;
  const mx::array* values_ = nullptr;  // Null unless the latents were expanded.
};

}  // namespace mlx_fused
