// One call of paged_attention: its options, its arrays, and their checks.
#pragma once

#include <array>
#include <optional>

#include "csrc/paged/pool.h"
#include "kernels/attention/args.h"

namespace mlx_fused::attention {

constexpr const char* kOp = "paged_attention";

struct Call {
  std::optional<double> scale;
  std::optional<int64_t> window;
  std::optional<double> softcap;
  bool causal;
  bool heads_first;
  bool returns_lse;
  std::optional<int64_t> v_bits = {};
  std::optional<int64_t> v_group_size = {};
  bool has_token_axis = false;  // Q, qv and the output are [B, H, 1, D], as a model has them.

  bool operator==(const Call&) const = default;
};

// Null where the call has no such array.
using Operands = std::array<const mx::array*, kBuffers>;

// `rows` is kKPool or kVPool.
inline Pool pool_in(const Operands& arrays, Buffer rows) {
  return {arrays[rows], arrays[rows + 1], arrays[rows + 2]};
}

// Refuses a wrong call, and returns the shape of the output.
mx::Shape check_call(const Call& call, const Operands& arrays);

}  // namespace mlx_fused::attention
