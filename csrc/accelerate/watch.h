// The state that accelerate's hooks share while an attention module runs.
//
// The hooks are in C++ because a decoding step is bound by the host: written in Python, they cost
// more than the launches that they save.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace mlx_fused {

namespace nb = nanobind;

// An attribute name that is hashed once.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

inline nb::dict attributes_of(nb::handle object) {
  static const nb::handle name = interned("__dict__");
  return nb::borrow<nb::dict>(object.attr(name));
}

struct Watch {
  // The innermost attention call of this thread that has a cache to fuse with, or null.
  static inline thread_local Watch* current = nullptr;

  void note_obstacle(const char* why) {
    static const nb::handle name = interned("obstacle");
    status[name] = nb::str(why);
  }

  nb::dict status;                  // The module's own: gets "fused", or the last "obstacle".
  std::vector<nb::object> rotated;  // The handles that its RoPE modules have returned.
};

}  // namespace mlx_fused
