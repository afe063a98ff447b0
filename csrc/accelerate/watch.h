// The state that accelerate's hooks share while an attention module runs.
//
// The hooks are in C++ because a decoding step is bound by the host: written in Python, they cost
// more than the launches that they save.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace mlx_fused {

namespace nb = nanobind;

struct Watch {
  // The innermost attention call of this thread that has a cache to fuse with, or null.
  static inline thread_local Watch* current = nullptr;

  nb::dict status;                  // The module's own: gets "fused", or the last "obstacle".
  std::vector<nb::object> rotated;  // The handles that its RoPE modules have returned.
};

// An attribute name that is hashed once.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

}  // namespace mlx_fused
