// The experts' kernels on the CPU. A unit of each is 32 rows for one token, and a token's
// hidden features lie in their own order.
#pragma once

#include "kernels/experts/cpu_dot.h"

namespace mlx_fused::experts {
namespace {

// Fills up the last piece with zeros.
template <typename T>
void widen_row(float* to, const typename T::Bits* from, int64_t stride, uint32_t size) {
  for (uint32_t i = 0; i < (size + kPiece - 1) / kPiece * kPiece; ++i) {
    to[i] = i < size ? to_float(T(), from[i * stride]) : 0.0f;
  }
}

template <typename T>
void up(const Buffers<T>& b, const Args& a, uint32_t begin, uint32_t end) {
  const Scratch<float> x(a.width + kPiece);
  for (uint32_t unit = begin; unit < end; ++unit) {
    const uint32_t token = unit / a.pieces, piece = unit % a.pieces;
    if (unit == begin || piece == 0) {
      widen_row<T>(x.data(), b.row + offset_of(a.tokens, kRow, token), a.row_stride, a.width);
    }
    const Owner owner = owner_of(b, a, token, piece);
    if (!owner.is_valid) {
      continue;
    }
    const uint32_t first = owner.piece * kPiece, gate_role = owner.role + kRoutedGate;
    const uint32_t rows = smaller(kPiece, a.hidden_size[owner.role] - first);
    const Product product = {owner.expert, first, rows, a.width, x.data()};
    float gates[kPiece] = {}, ups[kPiece] = {};
    add_rows(gates, b.matrices[gate_role], a.matrices[gate_role], product, 1.0f);
    add_rows(ups, b.matrices[owner.role], a.matrices[owner.role], product, 1.0f);

    const bool is_gated = a.matrices[gate_role].format != kAbsent;
    const float weight = weight_of(b, a, token, owner);
    float* hidden = b.hidden + int64_t(unit) * kPiece;
    for (uint32_t i = 0; i < kPiece; i += kLanes) {
      const Floats gate = read<Floats>(gates + i), own = read<Floats>(ups + i);
      write(hidden + i, weight * activate<Vector>(a.activation, is_gated, gate, own));
    }
    std::memset(hidden + rows, 0, (kPiece - rows) * sizeof(float));
  }
}

template <typename T>
void down(const Buffers<T>& b, const Args& a, uint32_t begin, uint32_t end) {
  for (uint32_t unit = begin; unit < end; ++unit) {
    const uint32_t token = divide(unit, a.tiles);
    const uint32_t first = (unit - token * a.tiles.value) * kPiece;
    const uint32_t rows = smaller(kPiece, a.width - first);
    float sums[kPiece] = {};
    if (a.has_row) {
      const int64_t at = offset_of(a.tokens, kRow, token) + first * a.row_stride;
      widen_row<T>(sums, b.row + at, a.row_stride, rows);
    }
    for (uint32_t slot = 0; slot <= a.top_k; ++slot) {
      const uint32_t piece = slot * a.expert_pieces.value;
      if (const Owner owner = owner_of(b, a, token, piece); owner.is_valid && piece < a.pieces) {
        const float* x = b.hidden + (int64_t(token) * a.pieces + piece) * kPiece;
        add_rows(
            sums, b.matrices[owner.role], a.matrices[owner.role],
            {owner.expert, first, rows, a.hidden_size[owner.role], x},
            weight_of(b, a, token, owner));
      }
    }
    narrow_row<T>(b.out[0] + int64_t(token) * a.width + first, sums, rows);
  }
}

template <typename T>
void normalize(float* x, const Buffers<T>& b, const Args& a) {
  const Row<Float32> row(reinterpret_cast<const uint32_t*>(x), 1);
  const float scale = inverse_rms_of(row, a.width, a.extras.eps);
  for (uint32_t i = 0; i < a.width; ++i) {
    x[i] = x[i] * scale * to_float(T(), b.norm_weight[i * a.extras.norm_stride]);
  }
}

template <typename T>
void linear(const Buffers<T>& b, const Args& a, uint32_t begin, uint32_t end) {
  const Scratch<float> x(a.width + kPiece);
  for (uint32_t unit = begin; unit < end; ++unit) {
    const uint32_t token = divide(unit, a.tiles);
    const uint32_t number = unit - token * a.tiles.value;
    const auto [role, first] = stripe_of(a, number, kPiece);
    const uint32_t size = a.hidden_size[role];
    if (unit == begin || number == 0) {
      widen_row<T>(x.data(), b.row + offset_of(a.tokens, kRow, token), a.row_stride, a.width);
      if (a.extras.has_norm) {
        normalize(x.data(), b, a);
      }
    }
    if (a.extras.keeps_normed && number == 0) {
      narrow_row<T>(b.normed + int64_t(token) * a.width, x.data(), a.width);
    }
    const Product product = {0, first, smaller(kPiece, size - first), a.width, x.data()};
    float sums[kPiece] = {};
    for (uint32_t i = 0; i < product.rows; ++i) {
      sums[i] = residual_of(b, a, token, role, first + i);
    }
    add_rows(sums, b.matrices[role], a.matrices[role], product, 1.0f);
    narrow_row<T>(b.out[role] + int64_t(token) * size + first, sums, product.rows);
  }
}

}  // namespace
}  // namespace mlx_fused::experts
