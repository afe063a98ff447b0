// The bodies of the experts' two kernels, and of `linear`, on Metal and CUDA.
#pragma once

#include "kernels/common/formulas.h"
#include "kernels/experts/gpu_dot.h"

namespace mlx_fused {
namespace experts {

// A variable index, or a choice between whole structs, would move the pointers out of the
// registers.
template <typename T>
MF_FUNC MatrixBuffers<T> either(bool is_first, MatrixBuffers<T> first, MatrixBuffers<T> second) {
  const MatrixBuffers<T> chosen = {
      is_first ? first.weight : second.weight, is_first ? first.scales : second.scales,
      is_first ? first.biases : second.biases, is_first ? first.bias : second.bias};
  return chosen;
}

// Of the up or down projection of kRouted or kShared, or else of its gate.
template <typename T>
MF_FUNC MatrixBuffers<T> matrix_of(Buffers<T> b, uint32_t role, bool is_gate) {
  const bool is_routed = role == kRouted;
  return either<T>(
      is_gate, either<T>(is_routed, b.matrices[kRoutedGate], b.matrices[kSharedGate]),
      either<T>(is_routed, b.matrices[kRouted], b.matrices[kShared]));
}

// The same four features of all of a token's pieces lie side by side, as its threads read them.
MF_FUNC int64_t
hidden_at(const MF_CONSTANT Args& a, uint32_t token, uint32_t piece, uint32_t feature) {
  return int64_t(token) * a.pieces * kPiece + (feature / 4 * a.pieces + piece) * 4 + feature % 4;
}

template <typename T>
MF_FUNC Features load_features(
    const MF_DEVICE typename T::Bits* from, int64_t stride, uint32_t count, uint32_t access) {
  Features x;
  MF_UNROLL
  for (uint32_t first = 0; first < kPiece; first += T::kWidth) {
    const Values<T> some =
        unpack<T>(load<T>(from + first * stride, stride, count - smaller(first, count), access));
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      x.at[first + i] = some.at[i];
    }
  }
  return x;
}

// With kWhole, only an unquantized row can end within a piece.
MF_FUNC uint32_t features_in(uint32_t piece, uint32_t size, Options options) {
  const bool is_full = options.access == kWhole && (options.formats >> kPlain & 1) == 0;
  return is_full ? uint32_t(kPiece) : smaller(kPiece, size - piece * kPiece);
}

// Leaves each row's sum over the SIMD group in `partial`, for the whole threadgroup.
MF_FUNC void share_sums(Sums sums, uint32_t tid, MF_SHARED float* partial) {
  MF_UNROLL
  for (uint32_t r = 0; r < kRows; ++r) {
    const float total = sum_over_simdgroup(sums.at[r]);
    if (tid % kSimdWidth == 0) {
      partial[tid / kSimdWidth * kRows + r] = total;
    }
  }
  synchronize_threadgroup();
}

// The sum of one number from each SIMD group.
MF_FUNC float sum_of_shares(const MF_SHARED float* first, uint32_t stride, uint32_t threads) {
  float total = 0.0f;
  for (uint32_t i = 0; i < threads / kSimdWidth; ++i) {
    total += first[i * stride];
  }
  return total;
}

// A threadgroup has kUpRows hidden features of one token. The lanes take a row's pieces in turn.
template <typename T>
MF_FUNC void up_thread(
    Buffers<T> b,
    const MF_CONSTANT Args& a,
    Options options,
    uint32_t group,
    uint32_t tid,
    MF_SHARED float* partial) {
  const uint32_t token = divide(group, a.tiles);
  const uint32_t first = (group - token * a.tiles.value) * kUpRows;
  const Owner owner = owner_of<T>(b, a, token, first / kPiece);
  if (!owner.is_valid) {
    return;
  }
  const float weight = weight_of<T>(b, a, token, owner);
  const uint32_t first_row = owner.piece * kPiece + first % kPiece;
  const uint32_t size = a.hidden_size[owner.role];
  const uint32_t role = owner.role + (tid < kUpThreads / 2 ? 0 : uint32_t(kRoutedGate));
  const MatrixBuffers<T> data = matrix_of<T>(b, owner.role, role >= kRoutedGate);
  const int64_t stride = feature_stride(a.row_stride, options.access);
  const MF_DEVICE typename T::Bits* input = b.row + offset_of(a.tokens, kRow, token);

  Sums sums = {};
  Tile tile = {owner.expert, first_row + tid / kSimdWidth * kRows % kUpRows, size - 1, 0, 0};
  const uint32_t width = a.matrices[role].format == kAbsent ? 0 : a.width;
  MF_NO_UNROLL
  for (tile.piece = tid % kSimdWidth; tile.piece * kPiece < width; tile.piece += kSimdWidth) {
    tile.count = features_in(tile.piece, width, options);
    const Features x =
        load_features<T>(input + tile.piece * kPiece * stride, stride, tile.count, options.access);
    add_piece<T>(sums, data, a.matrices[role], tile, x, options);
  }
  share_sums(sums, tid, partial);

  if (tid < kUpRows) {
    const uint32_t row = smaller(first_row + tid, size - 1);
    const uint32_t gate_role = owner.role + kRoutedGate;
    const float up = partial[tid] + bias_of<T>(data, a.matrices[role], owner.expert, row);
    const float gate = partial[kUpRows + tid] +
        bias_of<T>(matrix_of<T>(b, owner.role, true), a.matrices[gate_role], owner.expert, row);
    const bool is_gated = a.matrices[gate_role].format != kAbsent;
    const float value = weight * activate<Scalar>(a.activation, is_gated, gate, up);
    b.hidden[hidden_at(a, token, first / kPiece, first % kPiece + tid)] =
        first_row + tid < size ? value : 0.0f;
  }
}

// A threadgroup has kRows features of one token's result. Its threads take the hidden pieces in
// turn, so that small experts still keep every lane busy.
template <typename T>
MF_FUNC void down_thread(
    Buffers<T> b,
    const MF_CONSTANT Args& a,
    Options options,
    uint32_t group,
    uint32_t tid,
    uint32_t threads,
    MF_SHARED float* partial) {
  const uint32_t token = divide(group, a.tiles);
  const uint32_t first_row = (group - token * a.tiles.value) * kRows;
  const uint32_t row = smaller(first_row + tid, a.width - 1);
  float total = 0.0f;
  if (tid < kRows && a.has_row) {
    total = widen(T(), b.row[offset_of(a.tokens, kRow, token) + row * a.row_stride], 0);
  }

  Sums sums = {};
  MF_NO_UNROLL
  for (uint32_t piece = tid; piece < a.pieces; piece += threads) {
    const Owner owner = owner_of<T>(b, a, token, piece);
    if (!owner.is_valid) {
      continue;
    }
    Features x;
    MF_UNROLL
    for (uint32_t first = 0; first < kPiece; first += 4) {
      const Chunk chunk =
          as_chunk(*(const MF_DEVICE uint4*)(b.hidden + hidden_at(a, token, piece, first)));
      MF_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        x.at[first + i] = Scalar::as_float(chunk.words[i]);
      }
    }
    const MF_CONSTANT Matrix& m = a.matrices[owner.role];
    const MatrixBuffers<T> data = matrix_of<T>(b, owner.role, false);
    const uint32_t count = features_in(owner.piece, a.hidden_size[owner.role], options);
    const Tile tile = {owner.expert, first_row, a.width - 1, owner.piece, count};
    add_piece<T>(sums, data, m, tile, x, options);
    if (m.has_bias && owner.piece == 0) {
      const float weight = weight_of<T>(b, a, token, owner);
      MF_UNROLL
      for (uint32_t r = 0; r < kRows; ++r) {
        const float bias = bias_of<T>(data, m, owner.expert, smaller(first_row + r, a.width - 1));
        sums.at[r] = Scalar::fma(weight, bias, sums.at[r]);
      }
    }
  }
  share_sums(sums, tid, partial);

  if (tid < kRows && first_row + tid < a.width) {
    total += sum_of_shares(partial + tid, kRows, threads);
    b.out[0][int64_t(token) * a.width + row] = rounded<T>(total);
  }
}

// Multiplies a piece of x by the norm's weights, and returns the sum of its squares before that.
template <typename T>
MF_FUNC float weigh_piece(
    MF_THREAD Features& x, Buffers<T> b, const MF_CONSTANT Args& a, Options options, Tile tile) {
  const int64_t stride = feature_stride(a.extras.norm_stride, options.access);
  const Features weights = load_features<T>(
      b.norm_weight + tile.piece * kPiece * stride, stride, tile.count, options.access);
  float squares = 0.0f;
  MF_UNROLL
  for (uint32_t i = 0; i < kPiece; ++i) {
    squares = Scalar::fma(x.at[i], x.at[i], squares);
    x.at[i] *= weights.at[i];
  }
  return squares;
}

// A threadgroup has kRows rows of one matrix for one token, and its threads take the pieces in
// turn. Its neighbours have the other tokens, and so find those rows in a cache. It reads all of x
// anyway, so it works out the norm for itself, and scales its sums by that at the end.
template <typename T>
MF_FUNC void linear_thread(
    Buffers<T> b,
    const MF_CONSTANT Args& a,
    Options options,
    uint32_t group,
    uint32_t tid,
    uint32_t threads,
    MF_SHARED float* partial) {
  const uint32_t number = divide(group, a.token_count);
  const uint32_t token = group - number * a.token_count.value;
  const Stripe stripe = stripe_of(a, number, kRows);
  const uint32_t role = stripe.role, size = a.hidden_size[role];
  const MatrixBuffers<T> data = matrix_of<T>(b, role % kRoutedGate, role >= kRoutedGate);
  const int64_t stride = feature_stride(a.row_stride, options.access);
  const MF_DEVICE typename T::Bits* input = b.row + offset_of(a.tokens, kRow, token);

  Sums sums = {};
  float squares = 0.0f;
  Tile tile = {0, stripe.first_row, size - 1, 0, 0};
  MF_NO_UNROLL
  for (tile.piece = tid; tile.piece * kPiece < a.width; tile.piece += threads) {
    tile.count = features_in(tile.piece, a.width, options);
    Features x =
        load_features<T>(input + tile.piece * kPiece * stride, stride, tile.count, options.access);
    if (a.extras.has_norm) {
      squares += weigh_piece<T>(x, b, a, options, tile);
    }
    add_piece<T>(sums, data, a.matrices[role], tile, x, options);
  }
  MF_SHARED float* all_squares = partial + threads / kSimdWidth * kRows;
  if (a.extras.has_norm) {
    squares = sum_over_simdgroup(squares);
    if (tid % kSimdWidth == 0) {
      all_squares[tid / kSimdWidth] = squares;
    }
  }
  share_sums(sums, tid, partial);
  const float scale = a.extras.has_norm
      ? inverse_rms(sum_of_shares(all_squares, 1, threads), a.width, a.extras.eps)
      : 1.0f;

  // The token's threadgroups take the features of the normed x in turn.
  const uint32_t kept = a.extras.keeps_normed ? a.width : 0;
  for (uint32_t first = number; first < (kept + threads - 1) / threads; first += a.tiles.value) {
    const uint32_t i = first * threads + tid;
    if (i < kept) {
      const float weight = widen(T(), b.norm_weight[i * a.extras.norm_stride], 0);
      b.normed[int64_t(token) * kept + i] =
          rounded<T>(widen(T(), input[i * stride], 0) * scale * weight);
    }
  }

  const uint32_t row = stripe.first_row + tid;
  if (tid < kRows && row < size) {
    const float total = sum_of_shares(partial + tid, kRows, threads) * scale +
        bias_of<T>(data, a.matrices[role], 0, row) + residual_of<T>(b, a, token, role, row);
    MF_DEVICE typename T::Bits* out =
        role < 2 ? (role == 0 ? b.out[0] : b.out[1]) : (role == 2 ? b.out[2] : b.out[3]);
    out[int64_t(token) * size + row] = rounded<T>(total);
  }
}

}  // namespace experts
}  // namespace mlx_fused
