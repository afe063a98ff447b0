#pragma once

#include "csrc/core/batching.h"
#include "csrc/ops/rope/call.h"
#include "csrc/paged/ordering.h"

namespace mlx_fused::rope {

// Every member of the RoPE family.
//
// Inputs: the call's arrays in RopeBuffer order, then arrays that it only has to wait for.
// In a model's decoding step, Q, K and V are taken as their projections left them.
// Outputs: the rotated Q and K, where the op returns them, then the arrays of the pools.
class RopePrimitive : public PoolWriter {
 public:
  // Checks a call and adds it to the graph.
  static Arrays apply(const RopeCall& call, const RopeArrays& arrays, mx::Stream stream);

  RopePrimitive(mx::Stream stream, const RopeCall& call, uint32_t present)
      : PoolWriter(stream), call_(call), present_(present) {}

  const char* name() const override;
  bool is_equivalent(const mx::Primitive& other) const override;
  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override;

  Arrays jvp(
      const Arrays& primals, const Arrays& tangents, const std::vector<int>& argnums) override;
  Arrays vjp(
      const Arrays& primals,
      const Arrays& cotangents,
      const std::vector<int>& argnums,
      const Arrays& outputs) override;
  Mapped vmap(const Arrays& inputs, const std::vector<int>& axes) override;

  const mx::array* pool_of(size_t output, const Arrays& inputs) const override;
  bool is_idle(const Arrays& inputs) const override;

  const RopeCall& call() const { return call_; }
  RopeArrays by_buffer(const Arrays& inputs) const;

 private:
  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override;

  bool is_pool(size_t output) const { return output >= rotated_outputs(); }
  size_t rotated_outputs() const {
    return call_.op == RopeOp::rope_pool_fused ? 2 : present_ >> kQ & 1;
  }

  // The input whose shape and dtype each output has.
  mx::SmallVector<RopeBuffer> output_sources() const;

  // The rotation, or its transpose, of the one tangent that a transform may ask for.
  Arrays differentiate(
      const Arrays& primals,
      const Arrays& directions,
      const std::vector<int>& argnums,
      bool transpose);

  void refuse_if_writing(const char* transform) const;

  RopeCall call_;
  uint32_t present_;                    // Bit i is set if the call has RopeBuffer i.
  std::array<int, kParts> heads_ = {};  // Of Q, K and V, if the input is a projection. Otherwise 0.
};

}  // namespace mlx_fused::rope
