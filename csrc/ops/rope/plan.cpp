#include "csrc/ops/rope/plan.h"

#include "csrc/core/errors.h"
#include "csrc/core/planning.h"
#include "csrc/core/tuning.h"
#include "csrc/mlx_compat/buffers.h"
#include "kernels/paged/address.h"

namespace mlx_fused::rope {
namespace {

// Four SIMD groups: small enough that a call of a few tokens still spreads over several cores.
constexpr uint32_t kThreads = 128;

// The threadgroup memory for each head of each thread: see Cells in kernels/rope/gpu.h.
constexpr uint32_t kNoteBytes = 2 * sizeof(float);
constexpr uint32_t kRowBytes = 2 * kChunkBytes;

// A thread takes more heads, and so computes fewer angles, only while this many threads remain for
// each core.
constexpr uint64_t kThreadsPerCore = 256;

struct PartBindings {
  RopeBuffer in;
  RopeBuffer out;
  RopeBuffer norm;
  RopeBuffer bias;
  const PoolBindings* pool;
};
constexpr RopeBuffer kNone = kRopeBuffers;
constexpr PartBindings kPartBindings[kParts] = {
    {kQ, kQOut, kQNorm, kQBias, nullptr},
    {kK, kKOut, kKNorm, kKBias, &kPools[0]},
    {kV, kNone, kNone, kVBias, &kPools[1]}};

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
  const bool one_offset = !arrays[kOffsets] || arrays[kOffsets]->size() == 1;
  if (rank == 3 && !one_offset) {
    return {1, -1, 1};
  }
  return {rank - 2, rank - 3, size_t(rank - 3)};
}

Axes plan_sequences(const RopeArrays& arrays, const mx::array& lead, size_t rank) {
  mx::Strides offsets(rank, 0);
  if (rank > 0 && arrays[kOffsets] && arrays[kOffsets]->size() > 1) {
    offsets[0] = arrays[kOffsets]->strides()[0];
  }
  OperandStrides operands = {};
  for (uint32_t which = 0; which < kParts; ++which) {
    const mx::array* in = arrays[kPartBindings[which].in];
    operands[which] = in ? in->strides().data() : nullptr;
  }
  operands[kOffsetsOperand] = offsets.data();
  return to_axes(merge_axes(lead.shape(), rank, operands));
}

// Fills in where a part's data is.
void plan_data(
    Part& part,
    const PartBindings& bindings,
    const RopeCall& call,
    const RopeArrays& arrays,
    InputAxes axes,
    Alignment& alignment) {
  const auto array = [&](RopeBuffer buffer) { return buffer == kNone ? nullptr : arrays[buffer]; };
  const mx::array& in = *arrays[bindings.in];
  part.heads = axes.head < 0 ? 1 : in.shape(axes.head);
  part.size = in.shape(-1);
  part.in_token = in.strides(axes.token);
  part.in_head = axes.head < 0 ? 0 : in.strides(axes.head);
  part.in_feature = in.strides(-1);
  const uint32_t paired = call.settings.traditional ? part.dims : part.dims / 2;
  alignment.add((part.start | paired) * in.itemsize());
  alignment.add_rows(&in);

  if (const mx::array* out = array(bindings.out)) {
    part.has_out = true;
    part.out_sequence = int64_t(part.heads) * in.shape(axes.token) * part.size;
    part.out_token = out->strides(axes.token);
    part.out_head = axes.head < 0 ? 0 : out->strides(axes.head);
    alignment.add_rows(out);
  }
  if (const mx::array* norm = array(bindings.norm)) {
    part.norm = weights_of(norm);
    alignment.add_rows(norm);
  }
  if (const mx::array* bias = array(bindings.bias)) {
    part.bias = weights_of(bias);
    alignment.add_rows(bias);
    alignment.add(part.size * bias->itemsize());
  }
  if (bindings.pool && arrays[bindings.pool->rows]->size() > 0) {
    const Pool pool = bindings.pool->in(arrays);
    part.has_pool = true;
    part.pool = describe_pool(pool, call.heads_first, part.size);
    if (!pool.is_quantized()) {
      alignment.add_rows(pool.rows);
    }
    if (const mx::array* recent = arrays[bindings.pool->recent]) {
      if (!recent->flags().row_contiguous) {
        refuse(call.name(), "A recent pool must be contiguous, but got a view");
      }
      part.pool.has_hadamard = call.has_hadamard_in_values == (bindings.in == kV);
      part.out_head = part.size;
      alignment.add_rows(recent);
    }
  }
}

// Zero unless the lanes of a head have to talk to one another.
uint32_t cell_bytes(const Part& part) {
  return part.pool.bits != 0         ? kNoteBytes + kRowBytes
      : part.norm.type != kNoWeights ? kNoteBytes
                                     : 0;
}

bool shares_heads(const Part& part) { return cell_bytes(part) > 0; }

uint32_t choose_heads_per_thread(uint64_t lanes_in_call, uint32_t most, const Backend& backend) {
  if (const uint32_t forced = tuning().heads_per_thread) {
    return std::bit_floor(std::min(forced, most));
  }
  const uint64_t to_fill = kThreadsPerCore * cores_to_fill(backend);
  return uint32_t(std::bit_floor(std::clamp<uint64_t>(lanes_in_call / to_fill, 1, most)));
}

// Nothing here but the split into bundles depends on the number of tokens, and no sum crosses a
// bundle's heads, so a token's bits do not depend on its batch.
void plan_grid(RopePlan& plan, uint32_t tokens, uint32_t width, const Backend& backend) {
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
  for (const Part& part : plan.args.parts) {
    if (shares_heads(part)) {
      most = std::min(most, backend.max_threadgroup_bytes() / (plan.threads * cell_bytes(part)));
    }
  }
  const uint32_t heads = choose_heads_per_thread(lanes_per_token * tokens, most, backend);
  plan.options.heads_per_thread = heads;
  const uint32_t cells = heads * plan.threads;
  plan.args.first_row_chunk = cells * kNoteBytes / kChunkBytes;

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
    plan.threadgroup_bytes[which] = cells * cell_bytes(part);
    next += plan.threadgroups[which];
  }
  plan.split = tuning().split;
}

// Takes the element of an array that has only one, if the host can read it, in place of the array.
int64_t take_if_known(IndexArray& index, const mx::array* x) {
  if (!x || x->size() != 1 || !is_tiny_and_known(*x)) {
    return 0;
  }
  const int64_t element = read_index(x->data<uint8_t>(), index, 0);
  index.type = kNoIndex;
  return element;
}

void take_lone_token(LocateArgs& a, const RopeArrays& arrays, uint32_t angles) {
  if (angles != kTurnsAxes) {
    a.first_position = take_if_known(a.positions, arrays[kPositions]);
  }
  a.first_index = uint32_t(std::min<uint64_t>(take_if_known(a.slots, arrays[kSlots]), kNowhere));
}

}  // namespace

LocateArgs plan_locate(
    const RopeArrays& arrays, uint32_t tokens, uint32_t blocks, uint32_t block_size) {
  LocateArgs args = {};
  args.positions = index_array(arrays[kPositions]);
  args.slots = index_array(arrays[kSlots]);
  args.offsets = index_array(arrays[kOffsets]);
  args.seqlens = index_array(arrays[kSeqlens]);
  args.cu_seqlens = index_array(arrays[kCuSeqlens]);
  args.paging = describe_paging(blocks, block_size, arrays[kBlockTable]);
  args.sequences = arrays[kSeqlens] ? arrays[kSeqlens]->shape(0) : 0;
  args.tokens = tokens;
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
  args.angle = call.settings.args;
  args.angle.freq_stride = arrays[kAngles]->strides()[0];
  uint32_t blocks = 0;
  uint32_t block_size = 0;
  if (arrays[kKPool]) {
    const PoolAxes pool(*arrays[kKPool], call.heads_first);
    blocks = pool.blocks;
    block_size = pool.block_size;
  }
  args.locate = plan_locate(arrays, tokens, blocks, block_size);
  if (const mx::array* recent = arrays[kKRecent]) {
    args.recent_capacity = recent->shape(0) * recent->shape(1);
    args.recent_slots = index_array(arrays[kRecentSlots]);
  }
  args.locate.first_position = call.first_position;
  args.locate.first_index = call.first_index;
  if (call.locator() == kListed) {
    take_lone_token(args.locate, arrays, call.settings.source);
  }

  Options& options = plan.options;
  Alignment alignment(backend);
  options.traditional = call.settings.traditional;
  options.locator = call.locator();
  options.angles = call.settings.source;
  for (uint32_t which = 0; which < kParts; ++which) {
    Part& part = args.parts[which];
    if (which != kPartV) {
      part.size = lead.shape(-1);
      part.start = call.settings.start;
      part.dims = call.settings.dims;
    }
    const mx::array* in = arrays[kPartBindings[which].in];
    if (in && in->size() > 0) {
      plan_data(part, kPartBindings[which], call, arrays, axes, alignment);
      options.norm |= part.norm.type != kNoWeights || part.bias.type != kNoWeights;
      options.quantize |= part.pool.bits != 0;
      plan.bytes += in->nbytes() * (1 + part.has_out + part.has_pool);
    }
  }
  options.access = alignment.access();
  options.only_part = kParts;
  if (backend.max_threadgroup_bytes() > 0) {
    plan_grid(plan, tokens, width_of(lead), backend);
  }
  return plan;
}

}  // namespace mlx_fused::rope
