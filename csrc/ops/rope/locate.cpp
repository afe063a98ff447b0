// locate_tokens: the search that append_kv runs, as an op of its own.
#include "csrc/core/errors.h"
#include "csrc/core/planning.h"
#include "csrc/ops/rope/ops.h"
#include "csrc/ops/rope/plan.h"
#include "csrc/paged/checks.h"

namespace mlx_fused::rope {
namespace {

constexpr const char* kOp = "locate_tokens";

// Inputs: seqlens, cu_seqlens, and the block table if there is one.
class LocateTokens : public FusedPrimitive {
 public:
  LocateTokens(mx::Stream stream, int tokens, int block_size)
      : FusedPrimitive(stream), tokens_(tokens), block_size_(block_size) {}

  DEFINE_NAME(LocateTokens)

  bool is_equivalent(const mx::Primitive& other) const override {
    const auto& locate = static_cast<const LocateTokens&>(other);
    return tokens_ == locate.tokens_ && block_size_ == locate.block_size_;
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    check_ragged(kOp, "seqlens", inputs[0], &inputs[1], table(inputs));
    return {{tokens_}, {tokens_}};
  }

 private:
  static const mx::array* table(const Arrays& inputs) {
    return inputs.size() > 2 ? &inputs[2] : nullptr;
  }

  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    backend.allocate(outputs[0], stream());
    backend.allocate(outputs[1], stream());
    if (tokens_ == 0) {
      return;
    }
    RopeArrays arrays = {};
    arrays[kSeqlens] = &inputs[0];
    arrays[kCuSeqlens] = &inputs[1];
    arrays[kBlockTable] = table(inputs);
    // The pools are not known here, so a block counts as long as its slots fit in an int32.
    const LocateArgs args = plan_locate(arrays, tokens_, INT32_MAX / block_size_, block_size_);
    Binding bindings[kLocateBuffers];
    for (RopeBuffer buffer : {kSeqlens, kCuSeqlens, kBlockTable}) {
      bindings[buffer] = binding(arrays[buffer], false);
    }
    bindings[kPositionsOut] = binding(&outputs[0], true);
    bindings[kSlotsOut] = binding(&outputs[1], true);
    backend.launch(
        {.family = "rope",
         .kernel = "locate_tokens",
         .args = bytes_of(args),
         .bindings = bindings,
         .grid = {.threadgroups = {ceil_div(tokens_, kMaxThreads)}, .threads = {kMaxThreads}},
         .work = {.units = uint32_t(tokens_), .bytes = 2 * outputs[0].nbytes()}},
        stream());
  }

  int tokens_;
  int block_size_;
};

}  // namespace

Arrays locate_tokens(const Batch& batch, int64_t tokens, int64_t block_size, mx::Stream stream) {
  if (tokens < 0 || tokens > INT32_MAX) {
    refuse(kOp, "num_tokens must be from 0 to 2^31 - 1, but got ", tokens);
  }
  if (block_size < 1 || block_size > INT32_MAX) {
    refuse(kOp, "block_size must be from 1 to 2^31 - 1, but got ", block_size);
  }
  Arrays inputs = {batch.seqlens, batch.cu_seqlens};
  if (batch.block_table) {
    inputs.push_back(*batch.block_table);
  }
  auto primitive = std::make_shared<LocateTokens>(stream, int(tokens), int(block_size));
  return mx::array::make_arrays(
      primitive->output_shapes(inputs), {mx::int32, mx::int32}, primitive, inputs);
}

}  // namespace mlx_fused::rope
