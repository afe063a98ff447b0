// Finds a kernel by its name in the tables of the families. The build lists the families.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels/common/entry.h"
#include "mlx_fused_families.h"  // Generated: MF_FOR_EACH_FAMILY.

namespace mlx_fused {

// Only the tables of the target's instruction sets exist, and only the CUDA library has CUDA's.
#define MF_DECLARE_TABLES(family, unused)                                     \
  namespace family {                                                          \
  extern const CpuEntry baseline_entries[], avx2_entries[], avx512_entries[]; \
  extern const CudaEntry cuda_entries[];                                      \
  }
MF_FOR_EACH_FAMILY(MF_DECLARE_TABLES, )

// A braced list of each family's table of that name.
#define MF_TABLE_OF(family, table) family::table,
#define MF_TABLES(table)                   \
  {                                        \
    MF_FOR_EACH_FAMILY(MF_TABLE_OF, table) \
  }

template <typename Tables>
const auto& find_entry(const Tables& tables, std::string_view kernel) {
  for (const auto* table : tables) {
    for (const auto* entry = table; entry->name; ++entry) {
      if (kernel == entry->name) {
        return *entry;
      }
    }
  }
  throw std::runtime_error("[mlx_fused] There is no kernel named " + std::string(kernel) + ".");
}

}  // namespace mlx_fused
