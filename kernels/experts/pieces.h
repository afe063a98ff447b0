// What every back end knows about a piece: whose it is, where its codes lie, and its activation.
#pragma once

#include "kernels/common/activations.h"
#include "kernels/experts/args.h"

namespace mlx_fused {
namespace experts {

// The expert that one of a token's hidden pieces belongs to.
struct Owner {
  uint32_t role;  // kRouted or kShared.
  uint32_t slot;  // Among the token's choices.
  uint32_t expert;
  uint32_t piece;  // Among the expert's own.
  bool is_valid;
};

template <typename T>
MF_FUNC Owner owner_of(Buffers<T> b, const MF_CONSTANT Args& a, uint32_t token, uint32_t piece) {
  const uint32_t slot = smaller(divide(piece, a.expert_pieces), a.top_k);
  Owner owner = {kShared, slot, 0, piece - slot * a.expert_pieces.value, true};
  if (slot < a.top_k) {
    const int64_t at = offset_of(a.tokens, kIndices, token) + slot * a.indices.stride;
    const int64_t index = read_index_at(b.indices, a.indices, at);
    owner.role = kRouted;
    owner.expert = uint32_t(index);
    owner.is_valid = uint64_t(index) < a.experts;
  }
  return owner;
}

template <typename T>
MF_FUNC float weight_of(Buffers<T> b, const MF_CONSTANT Args& a, uint32_t token, Owner owner) {
  if (owner.role == kRouted) {
    const int64_t at = offset_of(a.tokens, kWeights, token) + owner.slot * a.weights.stride;
    return read_float(b.weights, a.weights.type, at, 1.0f);
  }
  const int64_t at = offset_of(a.tokens, kSharedLogit, token);
  const uint32_t type = a.shared_logit.type;
  return type == kNoFloats ? 1.0f : sigmoid(read_float(b.shared_logit, type, at));
}

// The rows of `linear`'s matrices follow one another, in stripes of `height`.
struct Stripe {
  uint32_t role;
  uint32_t first_row;
};

MF_FUNC Stripe stripe_of(const MF_CONSTANT Args& a, uint32_t number, uint32_t height) {
  Stripe stripe = {0, number * height};
  for (; stripe.first_row >= a.hidden_size[stripe.role]; ++stripe.role) {
    stripe.first_row -= (a.hidden_size[stripe.role] + height - 1) / height * height;
  }
  return stripe;
}

MF_FUNC int64_t
element_at(const MF_CONSTANT Strides& strides, uint32_t expert, uint32_t row, uint32_t column) {
  return expert * strides.expert + row * strides.row + column * strides.column;
}

template <typename T>
MF_FUNC float bias_of(
    MatrixBuffers<T> data, const MF_CONSTANT Matrix& m, uint32_t expert, uint32_t row) {
  return m.has_bias ? to_float(T(), data.bias[element_at(m.strides[kBias], expert, row, 0)]) : 0.0f;
}

// What `linear` adds to a product.
template <typename T>
MF_FUNC float residual_of(
    Buffers<T> b, const MF_CONSTANT Args& a, uint32_t token, uint32_t role, uint32_t row) {
  if (!a.extras.has_residual || role != 0) {
    return 0.0f;
  }
  const int64_t start = offset_of(a.tokens, kLinearResidualOperand, token);
  return to_float(T(), b.linear_residual[start + row * a.extras.residual_stride]);
}

// The bits of a piece's words from bit `first` on, of which the caller needs `count`.
MF_FUNC uint32_t bits_from(const MF_THREAD uint32_t* words, uint32_t first, uint32_t count) {
  const uint32_t low = words[first / 32] >> first % 32;
  return first % 32 + count > 32 ? low | words[first / 32 + 1] << (32 - first % 32) : low;
}

// The scale of an mxfp4, mxfp8 or nvfp4 group. The first two have a power of two.
MF_FUNC float fp_scale(uint32_t format, uint32_t code) {
  return format == kNvfp4 ? minifloat<Scalar, 4, 3>(code)
                          : Scalar::as_float(code ? code << 23 : 1u << 22);
}

// The comparisons let a NaN through.
template <typename M>
MF_FUNC typename M::F activate(
    const MF_CONSTANT Activation& f, bool is_gated, typename M::F gate, typename M::F up) {
  typedef typename M::F F;
  const F zero = M::splat(0.0f);
  const F input = is_gated ? gate : up;
  const F g = input > f.gate_limit ? M::splat(f.gate_limit) : input;
  const F positive = g < zero ? zero : g;
  const F argument = g * M::fma(g * f.cubic, g, M::splat(f.slope));
  const F value = f.is_relu2 ? positive * positive : times_sigmoid<M>(g, argument);
  const F capped = up > f.up_limit ? M::splat(f.up_limit) : up;
  const F clipped = capped < -f.up_limit ? M::splat(-f.up_limit) : capped;
  return is_gated ? value * (clipped + f.offset) : value;
}

}  // namespace experts
}  // namespace mlx_fused
