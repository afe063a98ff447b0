#include "csrc/rope/call.h"

#include <cstring>
#include <tuple>

namespace mlx_fused {

bool RopeCall::operator==(const RopeCall& other) const {
  const auto fields = [](const RopeCall& call) {
    const Rotation& r = call.rotation;
    return std::tie(
        call.op, call.whole_head, call.heads_first, call.norm_eps, call.first_position,
        call.first_index, r.dims, r.start, r.traditional, r.source, r.axes);
  };
  return fields(*this) == fields(other) &&
      std::memcmp(&rotation.args, &other.rotation.args, sizeof(RotationArgs)) == 0;
}

const char* RopeCall::name() const {
  constexpr const char* kNames[] = {"rope_pool_fused", "Rotary", "rope", "append_kv", "accelerate"};
  return kNames[size_t(op)];
}

const char* RopeCall::name(RopeBuffer buffer) const {
  const bool ragged = op == RopeOp::append_kv;
  switch (buffer) {
    case kPositions:
      return ragged ? "seqlens" : locator() == kSequential ? "offset" : "positions";
    case kSlots:
      return ragged ? "cu_seqlens" : "slots";
    case kBlockTable:
      return "block_table";
    case kAngles:
      return op == RopeOp::rope ? "freqs" : "rotary";
    case kQ:
      return op == RopeOp::rope ? "a" : op == RopeOp::rotary ? "x" : "q";
    case kK:
      return "k";
    case kV:
      return "v";
    case kQNorm:
      return "q_norm";
    case kKNorm:
      return "k_norm";
    case kKPool:
      return ragged ? "k_cache" : "k_pool";
    case kKScales:
      return ragged ? "k_cache's scales" : "k_pool's scales";
    case kKBiases:
      return ragged ? "k_cache's biases" : "k_pool's biases";
    case kVPool:
      return ragged ? "v_cache" : "v_pool";
    case kVScales:
      return ragged ? "v_cache's scales" : "v_pool's scales";
    case kVBiases:
      return ragged ? "v_cache's biases" : "v_pool's biases";
    default:
      return "the output";
  }
}

}  // namespace mlx_fused
