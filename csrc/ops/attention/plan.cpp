#include "csrc/ops/attention/plan.h"

#include <cmath>
#include <numbers>

#include "csrc/core/planning.h"
#include "csrc/mlx_compat/buffers.h"
#include "kernels/attention/tasks.h"

namespace mlx_fused::attention {
namespace {

// The longest sequence alone gives this many tasks: about four for each core of an H100.
constexpr uint32_t kTasksToFill = 512;

// A wide table may hold only short sequences, and a worker with no task still takes time to start.
// So a large batch gets fewer workers for each sequence, and they take several tasks each.
constexpr uint32_t kMostWorkers = 8192;
constexpr uint32_t kFewestWorkersForSequence = 16;

// The CPU's queries and sums for this many columns stay in its second-level cache.
constexpr uint32_t kCpuColumns = 64;

struct KernelShape {
  std::string_view name;
  uint32_t features;
  uint32_t columns;
  uint32_t registers;
};

#define MF_DESCRIBE(features, columns, registers) \
  {MF_SHAPE_NAME(features, columns), features, columns, registers},
constexpr KernelShape kShapes[] = {MF_SHAPES(MF_DESCRIBE)};

// The features of V that one launch can take.
constexpr uint32_t kMostFeatures = 16 * kSimdWidth;

bool has_whole_rows(const mx::array& x, uint32_t head_size, const Backend& backend) {
  Alignment alignment(backend);
  alignment.add_rows(&x);
  return alignment.access() == kWhole && head_size % 8 == 0;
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
  batch.paging = describe_paging(axes.blocks, axes.block_size, arrays[kBlockTable]);
  batch.window = call.window.value_or(INT64_MAX);
  batch.sequences = arrays[kKvLens]->shape(0);
  batch.tokens = arrays[kQ]->shape(0);
  const int64_t room = int64_t(batch.paging.table_columns) * axes.block_size;
  batch.capacity = axes.blocks > 0 ? uint32_t(std::min<int64_t>(room, INT32_MAX)) : 0;
  batch.causal = call.causal;
  return batch;
}

// The most steps that a sequence with this many queries can have.
uint32_t most_steps(const Batch& batch, uint32_t queries) {
  const int64_t in_window = std::min<int64_t>(batch.window, batch.capacity) + queries - 1;
  return ceil_div(uint32_t(std::min<int64_t>(batch.capacity, in_window)), kStepKeys);
}

// The most spans that spans_of gives a single query for up to this many steps, if it has no limit.
// With n queries it gives a share of 1/n of them, rounded up.
uint32_t spans_for(uint32_t steps) {
  if (steps <= kUnsplitSteps) {
    return 1;
  }
  const uint32_t while_growing = std::min<uint32_t>(ceil_div(steps, kFewestSteps), kUsualSpans);
  return std::max(while_growing, ceil_div(steps, kUsualSteps));
}

uint32_t most_spans(const Args& a, uint32_t queries) {
  return std::min(spans_for(most_steps(a.batch, queries)), a.splitting.most_spans);
}

// Of a sequence that is no prompt.
uint32_t most_queries(const Batch& batch) {
  return batch.cu_seqlens.type == kNoIndex ? 1 : std::min<uint32_t>(batch.tokens, kFewQueries);
}

// The rule for splitting depends only on the heads, so a sequence's spans do not depend on its
// batch. The scratch memory has a bound for each token and one for each sequence, and this takes
// the lower. Returns its slots.
uint32_t plan_splitting(Args& a) {
  Splitting& s = a.splitting;
  const uint32_t tasks_in_span = a.kv_heads.value * ceil_div(a.group.value, 16);
  s.most_spans = std::max(kTasksToFill / tasks_in_span, uint32_t(kFewQueries));
  s.pitch = ceil_div(a.v_size, 8) * 8 + 4;

  const Batch& batch = a.batch;
  const uint32_t queries = most_queries(batch);
  const uint32_t per_token = most_spans(a, queries);
  if (per_token == 1) {
    return 0;
  }
  const uint32_t per_sequence = std::min(
      kQueriesWithAllSpans * s.most_spans, spans_for(most_steps(batch, queries)) + queries);
  if (uint64_t(per_token) * batch.tokens <= uint64_t(per_sequence) * batch.sequences) {
    return (s.slots_per_token = per_token) * batch.tokens;
  }
  return (s.slots_per_sequence = per_sequence) * batch.sequences;
}

// Lays out threadgroup memory for a shape that stores `stored` of its columns. Returns the bytes.
uint32_t lay_out(Layout& at, const Args& a, uint32_t columns, uint32_t stored, uint32_t itemsize) {
  uint32_t chunks = 0;
  const auto take = [&](uint32_t bytes) {
    return std::exchange(chunks, chunks + ceil_div(bytes, kChunkBytes));
  };
  take(stored * kStepKeys * itemsize);
  at.exchange = take(columns * kSimdgroups * sizeof(float));
  at.seen = take(columns * 2 * sizeof(uint32_t));
  at.votes = take(kSimdgroups * sizeof(uint32_t));
  at.k_notes = take((a.k_pool.bits ? 3 : 1) * kStepKeys * sizeof(int64_t));
  at.v_notes = take((a.v_pool.bits ? 3 : 1) * 2 * kStepKeys * sizeof(int64_t));
  // A lane's runs of quantized keys are spread over all operands of one fetch.
  const uint32_t together = a.k_pool.bits ? 8 / itemsize : 2;
  at.operands = ceil_div(a.k_size, 32 * together) * together;
  at.queries = take(stored * at.operands * 32 * itemsize);
  return chunks * kChunkBytes;
}

// The narrowest shape that has `wanted` columns, or else the widest that the GPU can hold.
void choose_shape(
    Pass& pass, const Args& a, uint32_t wanted, uint32_t itemsize, const Backend& backend) {
  const uint32_t left = std::min(a.v_size - pass.share.first_feature, kMostFeatures);
  const uint32_t features = std::max(std::bit_ceil(ceil_div(left, kSimdWidth)), 2u);
  // The runs of float32 take twice the registers.
  const uint32_t registers = itemsize == 4 ? 128 : backend.max_registers();
  for (const KernelShape& shape : kShapes) {
    if (shape.features != features || shape.registers > registers || pass.share.columns >= wanted) {
      continue;
    }
    // For the widest heads, even the first shape fits only with some of its columns.
    for (uint32_t stored = shape.columns; stored > pass.share.columns; stored /= 2) {
      Layout layout = {};
      const uint32_t bytes = lay_out(layout, a, shape.columns, stored, itemsize);
      if (bytes <= backend.max_threadgroup_bytes()) {
        pass.kernel = shape.name;
        pass.share.columns = stored;
        pass.share.layout = layout;
        pass.grid.threadgroup_bytes = bytes;
      } else if (shape.columns > 8) {
        break;
      }
    }
  }
}

// The queries of a typical sequence that is no prompt. A wrong guess costs only time.
uint32_t typical_queries(const Batch& batch) {
  const uint32_t mean = ceil_div(batch.tokens, std::max(batch.sequences, 1u));
  return mean <= kFewQueries ? mean : 1;
}

// What the CPU makes of the work, so that it takes as many threads as are worth waking.
size_t bytes_of_work(const Args& a, uint32_t queries) {
  const double row = 4.0 * a.kv_heads.value * (a.k_size + a.v_size) * ceil_div(a.group.value, 4);
  return size_t(std::min(row * queries * (most_steps(a.batch, 1) * kStepKeys), 1e12));
}

Pass plan_attend(
    const Args& a,
    bool prompts,
    uint32_t first_feature,
    uint32_t itemsize,
    const Backend& backend) {
  const Batch& batch = a.batch;
  const uint32_t queries = prompts ? batch.tokens : typical_queries(batch);
  const uint32_t columns = queries * a.group.value;
  Pass pass = {};
  pass.share.prompts = prompts;
  pass.share.first_feature = first_feature;
  if (backend.max_threadgroup_bytes() > 0) {
    choose_shape(pass, a, columns, itemsize, backend);
  } else {
    pass.kernel = "attend";
    pass.share.columns = std::min(std::bit_ceil(columns), kCpuColumns);
  }

  pass.share.workers = ceil_div(columns, pass.share.columns);
  uint32_t sequences = 1;
  if (!prompts) {
    sequences = batch.sequences + (batch.cu_seqlens.type == kNoIndex ? 0 : 2);
    const uint32_t most =
        std::max(kMostWorkers / (sequences * a.kv_heads.value), kFewestWorkersForSequence);
    const uint32_t spans =
        std::min(ceil_div(spans_for(most_steps(batch, queries)), queries), a.splitting.most_spans);
    pass.share.workers = std::min(pass.share.workers * spans, most);
  }
  pass.grid.threadgroups = {pass.share.workers * a.kv_heads.value, sequences};
  pass.grid.threads = {kAttendThreads};
  pass.work = {pass.grid.threadgroups.x * sequences, bytes_of_work(a, batch.tokens)};
  return pass;
}

Pass plan_merge(const Args& a, uint32_t slots) {
  const uint32_t heads = a.kv_heads.value * a.group.value;
  const uint32_t threads = mergers_for(most_spans(a, most_queries(a.batch))) * kSimdWidth;
  Pass pass = {};
  pass.kernel = "merge_spans";
  pass.share.workers = typical_queries(a.batch);
  pass.grid = {
      {heads * pass.share.workers, a.batch.sequences, ceil_div(a.v_size, kMergeFeatures)},
      {threads},
      threads * kPartialBytes};
  pass.work = {heads * a.batch.sequences, sizeof(float) * slots * heads * a.splitting.pitch};
  return pass;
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
  a.v_pool = describe_pool(pool_in(arrays, kVPool), call.heads_first, a.v_size);
  a.q_token = q.strides(0);
  a.q_head = q.strides(1);
  a.q_feature = q.strides(2);
  a.q_is_whole = has_whole_rows(q, a.k_size, backend);
  a.sinks = weights_of(arrays[kSinks]);
  a.kv_heads = divisor(k_rows.shape(PoolAxes(k_rows, call.heads_first).head));
  a.group = divisor(q.shape(1) / a.kv_heads.value);
  a.has_lse = call.returns_lse;
  const double scale = call.scale.value_or(1 / std::sqrt(double(a.k_size)));
  a.scale = float(call.softcap ? scale / *call.softcap : scale * std::numbers::log2e);
  a.cap = float(call.softcap.value_or(0) * std::numbers::log2e);
  plan.options = {
      a.k_pool.bits, a.v_pool.bits, has_whole_rows(k_rows, a.k_size, backend),
      has_whole_rows(*arrays[kVPool], a.v_size, backend), call.softcap.has_value()};
  plan.slots = plan_splitting(a);

  const bool may_have_prompts = arrays[kCuSeqlens] && a.batch.tokens > kFewQueries;
  const uint32_t features = backend.max_threadgroup_bytes() > 0 ? kMostFeatures : a.v_size;
  for (uint32_t first = 0; first < a.v_size; first += features) {
    plan.passes.push_back(plan_attend(a, false, first, uint32_t(q.itemsize()), backend));
    if (may_have_prompts) {
      plan.passes.push_back(plan_attend(a, true, first, uint32_t(q.itemsize()), backend));
    }
  }
  if (plan.slots > 0) {
    plan.passes.push_back(plan_merge(a, plan.slots));
  }
  return plan;
}

}  // namespace mlx_fused::attention
