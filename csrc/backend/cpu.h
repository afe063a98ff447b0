#pragma once

#include <string>
#include <vector>

#include "kernels/common/entry.h"

namespace mlx_fused {

struct InstructionSet {
  const char* name;
  std::vector<const CpuEntry*> tables;  // One for each family.
};

// Those that this processor can run, fastest first.
const std::vector<InstructionSet>& instruction_sets();

// Forces one of them, for tests and benchmarks. An empty name restores the fastest.
void use_instruction_set(const std::string& name);

}  // namespace mlx_fused
