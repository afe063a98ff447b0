#include "csrc/ops/attention/plan.h"

#include <cmath>
#include <numbers>

#include "csrc/core/planning.h"
#include "csrc/mlx_compat/buffers.h"
#include "csrc/paged/recent.h"

namespace mlx_fused::attention {
namespace {

bool has_whole_rows(const mx::array& x, uint32_t head_size, const Backend& backend) {
  Alignment alignment(backend);
  alignment.add_rows(&x);
  return alignment.access() == kWhole && head_size % 8 == 0;
}

QueryArgs describe_queries(const mx::array& q, const Backend& backend) {
  return {q.strides(0), q.strides(1), q.strides(2), has_whole_rows(q, q.shape(2), backend), 0};
}

Batch describe_batch(const Call& call, const Operands& arrays) {
  const PoolAxes axes(*arrays[kKPool], call.heads_first);
  Batch batch = {};
  batch.kv_lens = index_array(arrays[kKvLens]);
  if (is_tiny_and_known(*arrays[kKvLens])) {
    for (uint32_t i = 0; i < arrays[kKvLens]->size(); ++i) {
      batch.known_lengths[i] = read_index(arrays[kKvLens]->data<uint8_t>(), batch.kv_lens, i);
    }
    batch.kv_lens.type = kNoIndex;
  }
  batch.cu_seqlens = index_array(arrays[kCuSeqlens]);
  batch.kv_starts = index_array(arrays[kKvStarts]);
  batch.kv_ends = index_array(arrays[kKvEnds]);
  batch.left_to_prior = arrays[kPrior] ? kRecentKeys + 1 : 0;
  batch.paging = describe_paging(axes.blocks, axes.block_size, arrays[kBlockTable]);
  batch.window = call.window.value_or(INT64_MAX);
  batch.sequences = arrays[kKvLens]->shape(0);
  batch.tokens = arrays[kQ]->shape(0);
  const int64_t room = int64_t(batch.paging.table_columns) * axes.block_size;
  batch.capacity = axes.blocks > 0 ? uint32_t(std::min<int64_t>(room, INT32_MAX)) : 0;
  batch.causal = call.causal;
  return batch;
}

}  // namespace

Plan plan_attention(const Call& call, const Operands& arrays, const Backend& backend) {
  const mx::array& q = *arrays[kQ];
  const mx::array& k_rows = *arrays[kKPool];
  Plan plan = {};
  Args& a = plan.args;
  a.batch = describe_batch(call, arrays);
  a.k_size = q.shape(2);
  a.v_size = arrays[kOut]->shape(2);
  a.k_pool = describe_pool(pool_in(arrays, kKPool), call.heads_first, a.k_size);
  a.k_pool.has_hadamard = arrays[kPrior] != nullptr;
  a.v_pool = describe_pool(pool_in(arrays, kVPool), call.heads_first, a.v_size);
  a.q = describe_queries(q, backend);
  a.has_qv = arrays[kQv] != nullptr;
  a.qv = a.has_qv ? describe_queries(*arrays[kQv], backend) : QueryArgs();
  a.sinks = weights_of(arrays[kSinks]);
  a.kv_heads = divisor(k_rows.shape(PoolAxes(k_rows, call.heads_first).head));
  a.group = divisor(q.shape(1) / a.kv_heads.value);
  a.has_lse = call.returns_lse;
  const double scale = call.scale.value_or(1 / std::sqrt(double(a.k_size + a.has_qv * a.v_size)));
  a.scale = float(call.softcap ? scale / *call.softcap : scale * std::numbers::log2e);
  a.cap = float(call.softcap.value_or(0) * std::numbers::log2e);
  plan.options = {
      a.k_pool.bits,
      a.v_pool.bits,
      has_whole_rows(k_rows, a.k_size, backend),
      has_whole_rows(*arrays[kVPool], a.v_size, backend),
      call.softcap.has_value(),
      a.k_size,
      a.v_size,
      a.has_qv};
  plan_passes(plan, uint32_t(q.itemsize()), backend);
  return plan;
}

}  // namespace mlx_fused::attention
