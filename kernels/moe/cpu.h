// The mixture-of-experts epilogue on the CPU.
#pragma once

#include "kernels/common/activations.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/moe/args.h"

namespace mlx_fused::moe {
namespace {

using namespace cpu;

template <typename T>
void silu_mul(const SiluBuffers<T>& b, const SiluArgs& a, uint32_t begin, uint32_t end) {
  for (uint32_t item = begin; item < end;) {
    const uint32_t row = divide(item, a.chunks);
    const uint32_t chunk = item - row * a.chunks.value;
    const uint32_t chunks = smaller(a.chunks.value - chunk, end - item);
    const uint32_t first = chunk * T::kWidth;
    const auto gate = Row<T>(b.gate + offset_of(a.rows, kGate, row), a.gate_feature).from(first);
    const auto up = Row<T>(b.up + offset_of(a.rows, kUp, row), a.up_feature).from(first);
    const Row<T> product(b.product + int64_t(row) * a.width + first, 1);
    const uint32_t size = smaller(chunks * T::kWidth, a.width - first);
    for_blocks(size, gate.stride == 1 && up.stride == 1, [=](uint32_t at, auto count) {
      const Block x = gate.load(at, count);
      product.store(
          at, count, up.load(at, count) * Block{silu<Vector>(x.even), silu<Vector>(x.odd)});
    });
    item += chunks;
  }
}

template <typename T>
void weighted_sum(
    const SumBuffers<T>& b, const SumArgs& a, Options options, uint32_t begin, uint32_t end) {
  const Scratch<uint32_t> routing(a.experts);
  routing[0] = Scalar::as_bits(1.0f);  // It stays if there are no weights.
  const Scratch<uint32_t> gains(options.norm ? a.width : 0);
  widen_weights<T>(gains.data(), b.norm_weight, a.norm, 0, a.width);
  const bool contiguous = a.expert_feature == 1 && (!a.has_residual || a.residual_feature == 1);

  for (uint32_t token = begin; token < end; ++token) {
    widen_weights<T>(
        routing.data(), b.routing, a.routing, offset_of(a.tokens, kRouting, token), a.experts);
    const auto* experts = b.experts + offset_of(a.tokens, kExperts, token);
    const Row<T> residual(b.residual + offset_of(a.tokens, kResidual, token), a.residual_feature);
    const Row<T> out(b.sum + int64_t(token) * a.width, 1);
    for_blocks(a.width, contiguous, [&](uint32_t at, auto count) {
      Block sum = a.has_residual ? residual.load(at, count) : Block{};
      for (uint32_t s = 0; s < a.experts; ++s) {
        const Block x = Row<T>(experts + s * a.expert_stride, a.expert_feature).load(at, count);
        const Floats weight = Vector::splat(Scalar::as_float(routing[s]));
        sum = {Vector::fma(weight, x.even, sum.even), Vector::fma(weight, x.odd, sum.odd)};
      }
      out.store(at, count, sum);
    });
    if (options.norm) {
      const Row<T> normed(b.normed + int64_t(token) * a.width, 1);
      copy_row(normed, NormedRow<T>::of(out, a.width, gains.data(), a.norm_eps), a.width);
    }
  }
}

}  // namespace
}  // namespace mlx_fused::moe
