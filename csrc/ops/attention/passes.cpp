#include "csrc/ops/attention/passes.h"

#include "csrc/core/planning.h"
#include "csrc/core/tuning.h"
#include "kernels/attention/tasks.h"

namespace mlx_fused::attention {
namespace {

// The longest sequence alone gives each core this many tasks.
constexpr uint32_t kTasksPerCore = 4;

// A wide table may hold only short sequences, and a worker with no task still takes time to start.
// So a large batch gets fewer workers for each sequence, and they take several tasks each.
constexpr uint32_t kMostWorkersPerCore = 64;
constexpr uint32_t kFewestWorkersForSequence = 16;

// How many spans a sequence gets before they grow longer.
constexpr uint32_t kFewestUsualSpans = 8, kMostUsualSpans = 32;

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

// The most tiles that a sequence with this many queries can have.
uint32_t most_tiles(const Batch& batch, uint32_t queries) {
  const int64_t in_window = std::min<int64_t>(batch.window, batch.capacity) + queries - 1;
  return ceil_div(uint32_t(std::min<int64_t>(batch.capacity, in_window)), kTileKeys);
}

// The most spans that spans_of gives a single query, if it has no limit, for as many tiles as this
// many queries can have. With n queries it gives a share of 1/n of them, rounded up.
uint32_t unlimited_spans(const Args& a, uint32_t queries) {
  const uint32_t tiles = most_tiles(a.batch, queries);
  if (tiles <= kUnsplitTiles) {
    return 1;
  }
  const Splitting& s = a.splitting;
  const uint32_t while_growing = std::min<uint32_t>(ceil_div(tiles, kFewestTiles), s.usual_spans);
  return ceil_div(std::max(while_growing, ceil_div(tiles, s.usual_tiles)), s.stretch);
}

uint32_t most_spans(const Args& a, uint32_t queries) {
  return std::min(unlimited_spans(a, queries), a.splitting.most_spans);
}

// Of a sequence that is no prompt.
uint32_t most_queries(const Batch& batch) {
  return batch.cu_seqlens.type == kNoIndex ? 1 : std::min<uint32_t>(batch.tokens, kFewQueries);
}

// The rule for splitting depends only on the heads and the device, so a sequence's spans do not
// depend on its batch. The scratch memory has a bound for each token and one for each sequence, and
// this takes the lower. Returns its slots.
uint32_t plan_splitting(Args& a, const Backend& backend) {
  Splitting& s = a.splitting;
  const uint32_t tasks_in_span = a.kv_heads.value * ceil_div(a.group.value, 16);
  const uint32_t to_fill = kTasksPerCore * cores_to_fill(backend) / tasks_in_span;
  const uint32_t planned = std::max<uint32_t>(to_fill, kFewQueries);
  s.most_spans = std::max<uint32_t>(forced_or(tuning().most_spans, planned), kFewestUsualSpans);
  // Without matrix units a tile takes so long that a short sequence should fill the GPU too.
  const bool has_slow_tiles = backend.max_threadgroup_bytes() > 0 && !backend.has_matrix_units();
  s.usual_spans =
      std::clamp(has_slow_tiles ? s.most_spans / 2 : 0, kFewestUsualSpans, kMostUsualSpans);
  // With many columns or short rows, starting a task costs more against what its tiles read. But
  // a tile of MLA's one wide head takes several times as long, and no other head fills the GPU.
  const bool is_one_wide_head = a.kv_heads.value == 1 && a.v_size > 256;
  s.usual_tiles = is_one_wide_head ? 4 : 8;
  s.stretch = !is_one_wide_head && (a.group.value > 8 || a.k_size + a.v_size <= 128) ? 2 : 1;
  s.pitch = ceil_div(a.v_size, 8) * 8 + 4;

  const Batch& batch = a.batch;
  const uint32_t queries = most_queries(batch);
  const uint32_t per_token = most_spans(a, queries);
  if (per_token == 1) {
    return 0;
  }
  const uint32_t per_sequence =
      std::min(kQueriesWithAllSpans * s.most_spans, unlimited_spans(a, queries) + queries);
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
  take(stored * kTileKeys * itemsize);
  at.exchange = take(columns * kSimdgroups * sizeof(float));
  at.seen = take(columns * 2 * sizeof(uint32_t));
  at.votes = take(kSimdgroups * sizeof(uint32_t));
  at.k_offsets = take((a.k_pool.bits ? 3 : 1) * kTileKeys * sizeof(int64_t));
  at.v_offsets = take((a.v_pool.bits ? 3 : 1) * 2 * kTileKeys * sizeof(int64_t));
  const uint32_t operand = stored * 32 * itemsize;
  at.queries = take(query_operands(a.k_size, a.k_pool.bits, itemsize) * operand);
  at.qv = take(a.has_qv ? query_operands(a.v_size, a.v_pool.bits, itemsize) * operand : 0);
  return chunks * kChunkBytes;
}

// The narrowest shape that has `wanted` columns, or else the widest that the GPU can hold.
void choose_shape(
    Pass& pass, const Args& a, uint32_t wanted, uint32_t itemsize, const Backend& backend) {
  const uint32_t left = std::min(a.v_size - pass.partition.first_feature, kMostFeatures);
  const uint32_t features = std::max(
      std::bit_ceil(ceil_div(left, kSimdWidth)), a.has_qv ? uint32_t(kFewestFeaturesWithQv) : 2u);
  // The runs of float32 take twice the registers.
  const uint32_t registers = itemsize == 4 ? 128 : backend.max_registers();
  for (const KernelShape& shape : kShapes) {
    if (shape.features != features || shape.registers > registers ||
        (shape.columns == kDirectColumns) != (pass.partition.most_queries == 1) ||
        pass.partition.columns >= wanted) {
      continue;
    }
    // For the widest heads, even the first shape fits only with some of its columns.
    for (uint32_t stored = shape.columns; stored > pass.partition.columns; stored /= 2) {
      Layout layout = {};
      const uint32_t bytes = lay_out(layout, a, shape.columns, stored, itemsize);
      if (bytes <= backend.max_threadgroup_bytes()) {
        pass.kernel = shape.name;
        pass.partition.columns = stored;
        pass.partition.layout = layout;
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
  return size_t(std::min(row * queries * (most_tiles(a.batch, 1) * kTileKeys), 1e12));
}

// Decoding quantized pools waits for arithmetic, where fragments are multiplied without matrix
// units. So there a sequence with one query, for few heads, has a kernel without fragments.
bool has_direct_kernel(const Args& a, uint32_t itemsize, const Backend& backend) {
  return backend.max_threadgroup_bytes() > 0 && (itemsize == 4 || !backend.has_matrix_units()) &&
      a.k_pool.bits && a.v_pool.bits && a.group.value <= kDirectColumns && !a.has_qv &&
      a.v_size <= 8 * kSimdWidth;
}

// The sequences that a launch is for.
enum class Takes { lone_queries, few_queries, prompts };

Pass plan_attend(
    const Args& a, Takes takes, uint32_t first_feature, uint32_t itemsize, const Backend& backend) {
  const Batch& batch = a.batch;
  const bool prompts = takes == Takes::prompts, is_direct = takes == Takes::lone_queries;
  const uint32_t queries = prompts ? batch.tokens : is_direct ? 1 : typical_queries(batch);
  const uint32_t columns = queries * a.group.value;
  Pass pass = {};
  pass.partition.prompts = prompts;
  pass.partition.fewest_queries = !is_direct && has_direct_kernel(a, itemsize, backend) ? 2 : 1;
  pass.partition.most_queries = is_direct ? 1 : uint32_t(kFewQueries);
  pass.partition.first_feature = first_feature;
  if (backend.max_threadgroup_bytes() > 0) {
    choose_shape(pass, a, columns, itemsize, backend);
  } else {
    pass.kernel = "attend";
    pass.partition.columns = std::min<uint32_t>(std::bit_ceil(columns), kCpuColumns);
  }

  pass.partition.workers = ceil_div(columns, pass.partition.columns);
  uint32_t sequences = 1;
  if (!prompts) {
    sequences = batch.sequences + (batch.cu_seqlens.type == kNoIndex ? 0 : 2);
    const uint32_t in_all = kMostWorkersPerCore * cores_to_fill(backend);
    const uint32_t most = forced_or(
        tuning().most_workers,
        std::max(in_all / (sequences * a.kv_heads.value), kFewestWorkersForSequence));
    const uint32_t spans =
        std::min(ceil_div(unlimited_spans(a, queries), queries), a.splitting.most_spans);
    pass.partition.workers = std::min(pass.partition.workers * spans, most);
  }
  pass.grid.threadgroups = {pass.partition.workers * a.kv_heads.value, sequences};
  pass.grid.threads = {kAttendThreads};
  pass.work = {pass.grid.threadgroups.x * sequences, bytes_of_work(a, batch.tokens)};
  return pass;
}

// Prompts need no launch of their own if the batch is unlikely to have any, and the launch for the
// other sequences has workers enough for the longest that there could be.
bool can_take_prompts(const Partition& partition, const Args& a) {
  const Batch& batch = a.batch;
  return batch.tokens <= uint64_t(kFewQueries) * batch.sequences &&
      ceil_div(batch.tokens * a.group.value, partition.columns) <= partition.workers;
}

Pass plan_merge(const Args& a, uint32_t slots) {
  const uint32_t heads = a.kv_heads.value * a.group.value;
  const uint32_t threads = mergers_for(most_spans(a, most_queries(a.batch))) * kSimdWidth;
  Pass pass = {};
  pass.kernel = "merge_spans";
  pass.partition.workers = typical_queries(a.batch);
  pass.grid = {
      {heads * pass.partition.workers, a.batch.sequences, ceil_div(a.v_size, kMergeFeatures)},
      {threads},
      threads * kPartialBytes};
  pass.work = {heads * a.batch.sequences, sizeof(float) * slots * heads * a.splitting.pitch};
  return pass;
}

}  // namespace

void plan_passes(Plan& plan, uint32_t itemsize, const Backend& backend) {
  Args& a = plan.args;
  plan.slots = plan_splitting(a, backend);
  const bool may_have_prompts = a.batch.cu_seqlens.type != kNoIndex && a.batch.tokens > kFewQueries;
  const uint32_t features = backend.max_threadgroup_bytes() > 0 ? kMostFeatures : a.v_size;
  const bool is_direct = has_direct_kernel(a, itemsize, backend);
  if (is_direct) {
    plan.passes.push_back(plan_attend(a, Takes::lone_queries, 0, itemsize, backend));
  }
  const bool has_others = !is_direct || most_queries(a.batch) > 1;
  for (uint32_t first = 0; has_others && first < a.v_size; first += features) {
    plan.passes.push_back(plan_attend(a, Takes::few_queries, first, itemsize, backend));
    if (Partition& partition = plan.passes.back().partition; can_take_prompts(partition, a)) {
      partition.most_queries = a.batch.tokens;
    } else if (may_have_prompts) {
      plan.passes.push_back(plan_attend(a, Takes::prompts, first, itemsize, backend));
    }
  }
  if (plan.slots > 0) {
    plan.passes.push_back(plan_merge(a, plan.slots));
  }
}

}  // namespace mlx_fused::attention
