#include "csrc/rope/plan.h"

#include "csrc/planning.h"

namespace mlx_fused {
namespace {

constexpr uint32_t kThreads = 128;

// A thread takes more heads, and so computes fewer angles, only while this many threads remain to
// fill a GPU.
constexpr uint64_t kThreadsToFill = 1 << 15;

struct PartSlots {
  RopeBuffer in;
  RopeBuffer out;
  RopeBuffer norm;
  const PoolSlots* pool;
};
constexpr RopeBuffer kNone = kRopeBuffers;
constexpr PartSlots kPartSlots[kParts] = {
    {kQ, kQOut, kQNorm, nullptr}, {kK, kKOut, kKNorm, &kPools[0]}, {kV, kNone, kNone, &kPools[1]}};

// Which axis of an input is which. The axes before `first_inner` number the sequences.
struct InputAxes {
  int token;
  int head;  // -1 if there is none.
  size_t first_inner;
};

InputAxes input_axes(const RopeCall& call, const RopeArrays& arrays, int rank) {
  if (call.locator() != kSequential) {
    return {0, 1, 0};
  }
  // Sequences with one offset share their angles, as heads do.
  const bool one_offset = !arrays[kPositions] || arrays[kPositions]->size() == 1;
  if (rank == 3 && !one_offset) {
    return {1, -1, 1};
  }
  return {rank - 2, rank - 3, size_t(rank - 3)};
}

Axes plan_sequences(const RopeArrays& arrays, const mx::array& lead, size_t rank) {
  mx::Strides offsets(rank, 0);
  if (rank > 0 && arrays[kPositions] && arrays[kPositions]->size() > 1) {
    offsets[0] = arrays[kPositions]->strides()[0];
  }
  OperandStrides operands = {};
  for (uint32_t which = 0; which < kParts; ++which) {
    const mx::array* in = arrays[kPartSlots[which].in];
    operands[which] = in ? in->strides().data() : nullptr;
  }
  operands[kOffsetsOperand] = offsets.data();
  return to_axes(merge_axes(lead.shape(), rank, operands));
}

IndexArray index_array(const mx::array* x) {
  if (!x) {
    return {};
  }
  const mx::Strides& strides = x->strides();
  return {
      strides.size() == 2 ? strides[0] : 0, strides.empty() ? 0 : strides.back(),
      x->dtype() == mx::int32        ? kInt32
          : x->dtype() == mx::uint32 ? kUint32
                                     : kInt64,
      0};
}

PoolStrides pool_strides(const mx::array& pool, bool heads_first) {
  const PoolAxes axes(pool, heads_first);
  const mx::Strides& strides = pool.strides();
  return {
      strides[0], axes.offset < 0 ? 0 : strides[axes.offset], strides[axes.head], strides.back()};
}

// Fills in where a part's data is.
void plan_data(
    Part& part,
    const PartSlots& slots,
    const RopeCall& call,
    const RopeArrays& arrays,
    InputAxes axes,
    Alignment& alignment) {
  const auto array = [&](RopeBuffer buffer) { return buffer == kNone ? nullptr : arrays[buffer]; };
  const mx::array& in = *arrays[slots.in];
  part.heads = axes.head < 0 ? 1 : in.shape(axes.head);
  part.size = in.shape(-1);
  part.in_token = in.strides(axes.token);
  part.in_head = axes.head < 0 ? 0 : in.strides(axes.head);
  part.in_feature = in.strides(-1);
  const uint32_t paired = call.rotation.traditional ? part.dims : part.dims / 2;
  alignment.add((part.start | paired) * in.itemsize());
  alignment.add_rows(&in);

  if (const mx::array* out = array(slots.out)) {
    part.has_out = true;
    part.out_sequence = int64_t(part.heads) * in.shape(axes.token) * part.size;
    part.out_token = out->strides(axes.token);
    part.out_head = axes.head < 0 ? 0 : out->strides(axes.head);
    alignment.add_rows(out);
  }
  if (const mx::array* norm = array(slots.norm)) {
    part.norm = weights_of(norm);
    alignment.add_rows(norm);
  }
  if (slots.pool && arrays[slots.pool->rows]->size() > 0) {
    const mx::array& pool = *arrays[slots.pool->rows];
    part.has_pool = true;
    part.pool = pool_strides(pool, call.heads_first);
    if (const mx::array* scales = arrays[slots.pool->scales]) {
      part.bits = 32 * pool.shape(-1) / part.size;
      part.log2_group_size = std::countr_zero(part.size / scales->shape(-1));
      part.scales = pool_strides(*scales, call.heads_first);
      part.biases = pool_strides(*arrays[slots.pool->biases], call.heads_first);
    } else {
      alignment.add_rows(&pool);
    }
  }
}

bool shares_heads(const Part& part) { return part.norm.type != kNoWeights || part.bits != 0; }

uint32_t choose_heads_per_thread(uint64_t lanes_in_call, uint32_t most) {
  if (const uint32_t forced = tuning().heads_per_thread) {
    return std::bit_floor(std::min(forced, most));
  }
  return uint32_t(std::bit_floor(std::clamp<uint64_t>(lanes_in_call / kThreadsToFill, 1, most)));
}

// Nothing here but the split into bundles depends on the number of tokens, and no sum crosses a
// bundle's heads, so a token's bits do not depend on its batch.
void plan_grid(RopePlan& plan, uint32_t tokens, uint32_t width, uint32_t cells) {
  uint64_t lanes_per_token = 0;
  uint32_t lanes[kParts];
  plan.threads = kThreads;
  for (uint32_t which = 0; which < kParts; ++which) {
    const Part& part = plan.args.parts[which];
    lanes[which] = part.heads == 0
        ? 0
        : ceil_div(part.start, 2 * width) + ceil_div(part.dims, 2 * width) +
            ceil_div(part.size - part.start - part.dims, 2 * width);
    lanes_per_token += uint64_t(lanes[which]) * part.heads;
    if (shares_heads(part) && lanes[which] > kThreads) {
      plan.threads = kMaxThreads;
    }
  }
  uint32_t most = kMaxHeadsPerThread;
  if (plan.options.norm || plan.options.quantize) {
    most = std::min(most, cells / plan.threads);
  }
  const uint32_t heads = choose_heads_per_thread(lanes_per_token * tokens, most);
  plan.options.heads_per_thread = heads;

  uint32_t next = 0;
  for (uint32_t which = 0; which < kParts; ++which) {
    Part& part = plan.args.parts[which];
    const uint32_t bundles = ceil_div(part.heads, heads);
    part.lanes = divisor(lanes[which]);
    part.bundles = divisor(bundles);
    part.items = tokens * bundles * lanes[which];
    part.items_per_threadgroup =
        plan.threads - (shares_heads(part) ? plan.threads % part.lanes.value : 0);
    part.first_threadgroup = next;
    plan.threadgroups[which] = ceil_div(part.items, part.items_per_threadgroup);
    next += plan.threadgroups[which];
  }
  plan.split = tuning().split;
}

}  // namespace

LocateArgs plan_locate(
    Locator locator,
    const mx::array* positions,
    const mx::array* slots,
    const mx::array* block_table,
    uint32_t tokens,
    uint32_t blocks,
    uint32_t block_size) {
  LocateArgs args = {};
  args.positions = index_array(positions);
  args.slots = index_array(slots);
  args.block_table = index_array(block_table);
  args.tokens = tokens;
  args.sequences = locator == kRagged ? positions->shape(0) : 0;
  args.table_columns = block_table ? block_table->shape(1) : 1;
  args.blocks = block_size > 0 ? blocks : 0;
  args.block_size = divisor(block_size);
  return args;
}

RopePlan plan_rope(const RopeCall& call, const RopeArrays& arrays, const Backend& backend) {
  const mx::array& lead = *arrays[arrays[kQ] ? kQ : kK];
  const InputAxes axes = input_axes(call, arrays, int(lead.ndim()));
  uint32_t tokens = lead.shape(axes.token);
  for (size_t i = 0; i < axes.first_inner; ++i) {
    tokens *= lead.shape()[i];
  }

  RopePlan plan = {};
  RopeArgs& args = plan.args;
  args.length = divisor(lead.shape(axes.token));
  args.norm_eps = call.norm_eps;
  args.sequences = plan_sequences(arrays, lead, axes.first_inner);
  args.rotation = call.rotation.args;
  args.rotation.freq_stride = arrays[kAngles]->strides()[0];
  uint32_t blocks = 0;
  uint32_t block_size = 0;
  if (arrays[kKPool]) {
    const PoolAxes pool(*arrays[kKPool], call.heads_first);
    blocks = pool.blocks;
    block_size = pool.block_size;
  }
  args.locate = plan_locate(
      call.locator(), arrays[kPositions], arrays[kSlots], arrays[kBlockTable], tokens, blocks,
      block_size);
  args.locate.first_position = call.first_position;
  args.locate.first_index = call.first_index;

  Options& options = plan.options;
  Alignment alignment(backend);
  options.traditional = call.rotation.traditional;
  options.locator = call.locator();
  options.angles = call.rotation.source;
  for (uint32_t which = 0; which < kParts; ++which) {
    Part& part = args.parts[which];
    if (which != kPartV) {
      part.size = lead.shape(-1);
      part.start = call.rotation.start;
      part.dims = call.rotation.dims;
    }
    const mx::array* in = arrays[kPartSlots[which].in];
    if (in && in->size() > 0) {
      plan_data(part, kPartSlots[which], call, arrays, axes, alignment);
      options.norm |= part.norm.type != kNoWeights;
      options.quantize |= part.bits != 0;
      plan.bytes += in->nbytes() * (1 + part.has_out + part.has_pool);
    }
  }
  options.access = alignment.access();
  if (const uint32_t cells = backend.cells()) {
    plan_grid(plan, tokens, width_of(lead), cells);
  }
  return plan;
}

}  // namespace mlx_fused
