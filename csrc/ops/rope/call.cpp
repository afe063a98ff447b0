#include "csrc/ops/rope/call.h"

namespace mlx_fused::rope {

const char* RopeCall::name() const {
  constexpr const char* kNames[] = {"rope_pool_fused", "Rotary", "rope", "append_kv", "accelerate"};
  return kNames[size_t(op)];
}

const char* RopeCall::name(RopeBuffer buffer) const {
  const bool ragged = op == RopeOp::append_kv;
  switch (buffer) {
    case kPositions:
      return "positions";
    case kSlots:
      return "slots";
    case kOffsets:
      return "offset";
    case kSeqlens:
      return "seqlens";
    case kCuSeqlens:
      return "cu_seqlens";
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
    case kQBias:
    case kKBias:
    case kVBias:
      return "a projection's bias";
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
    case kRecentSlots:
      return "recent slots";
    case kKRecent:
    case kVRecent:
      return "a recent pool";
    default:
      return "the output";
  }
}

}  // namespace mlx_fused::rope
