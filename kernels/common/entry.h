// How a family offers its kernels to the CPU and CUDA back ends: as a table of entries, each with
// the name that a launch asks for. A table ends in an entry with no name.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {

// The type of the data that a kernel is instantiated for.
enum class ElementType : uint32_t { none, float32, float16, bfloat16 };

// Calls `function` with a Float32, a Float16 or a BFloat16.
template <typename Function>
auto with_element_type(ElementType type, Function function) {
  return type == ElementType::float32 ? function(Float32())
      : type == ElementType::float16  ? function(Float16())
                                      : function(BFloat16());
}

// Each pointer leads to one of the kernel's own structs.
struct CpuTask {
  ElementType type;
  const void* buffers;
  const void* args;
  const void* constants;
};

struct CpuEntry {
  const char* name;
  // Does units `begin` to `end` of a task. Each kernel has its own idea of a unit.
  void (*run)(const CpuTask& task, uint32_t begin, uint32_t end);
};

struct CudaEntry {
  const char* name;
  // The host symbol of the __global__ function to launch. Its parameters are the kernel's struct of
  // buffers, its struct of arguments and, if it has any, its struct of constants.
  const void* (*choose)(ElementType type, const void* constants);
};

template <typename Function>
const void* host_symbol(Function* function) {
  return reinterpret_cast<const void*>(function);
}

}  // namespace mlx_fused
