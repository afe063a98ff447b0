// Divides a call's work among launches, by the sizes of the call and of the device.
#pragma once

#include "csrc/backend/backend.h"
#include "kernels/attention/args.h"

namespace mlx_fused::attention {

struct Pass {
  std::string_view kernel;
  Partition partition;
  Grid grid;
  Work work;
};

struct Plan {
  Args args;  // All but its partition.
  Options options;
  uint32_t slots;  // Of scratch memory.
  mx::SmallVector<Pass, 5> passes;
};

// Fills in the splitting, the slots and the passes of a plan that has the rest.
void plan_passes(Plan& plan, uint32_t itemsize, const Backend& backend);

}  // namespace mlx_fused::attention
