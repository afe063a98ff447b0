// One run of one kernel, as a family describes it to a back end.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/common/entry.h"
#include "mlx/array.h"

namespace mlx_fused {

namespace mx = mlx::core;

// Metal has 31 indices. A kernel's arguments take one, and the arrays to wait for another.
constexpr size_t kMaxBindings = 29;

// As many as kernels/common/entry.metal declares.
constexpr size_t kMaxConstants = 8;

struct Binding {
  const mx::array* array = nullptr;  // Null if the kernel will not touch this buffer.
  bool written = false;
  bool is_pool = false;  // It outlives the call, which touches only a small part of it.
};

struct Size {
  uint32_t x = 1;
  uint32_t y = 1;
  uint32_t z = 1;
};

// How a GPU runs a kernel.
struct Grid {
  Size threadgroups;
  Size threads;  // In one threadgroup.
  uint32_t threadgroup_bytes = 0;
};

// How the CPU runs a kernel: it divides the units among as many threads as the bytes are worth.
struct Work {
  uint32_t units = 0;
  size_t bytes = 0;
};

struct Launch {
  std::string_view family;  // Its folder in kernels.
  std::string_view kernel;  // A string literal, which a back end may keep.
  ElementType type = ElementType::none;
  std::span<const std::byte> constants = {};  // A struct of uint32_t that Metal specialises for.
  std::span<const std::byte> args = {};
  std::span<const Binding> bindings = {};
  std::span<const mx::array> after = {};  // Not read, but their kernels have to finish first.
  Grid grid = {};
  Work work = {};
};

}  // namespace mlx_fused
