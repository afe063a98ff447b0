// Turns a call into launches. It goes by shapes alone, since the lengths may not be computed yet.
#pragma once

#include "csrc/backend/backend.h"
#include "csrc/ops/attention/call.h"

namespace mlx_fused::attention {

struct Pass {
  std::string_view kernel;
  Share share;
  Grid grid;
  Work work;
};

struct Plan {
  Args args;  // All but its share.
  Options options;
  uint32_t slots;  // Of scratch memory.
  mx::SmallVector<Pass, 5> passes;
};

// `arrays` has the outputs too, which are not empty.
Plan plan_attention(const Call& call, const Operands& arrays, const Backend& backend);

}  // namespace mlx_fused::attention
