// Notices what a user has changed. A hook stands in for other code, so it steps aside when that
// code has been patched, and reads a module again when its settings have changed.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace mlx_fused {

namespace nb = nanobind;

// The functions that one hook stands in for.
class Originals {
 public:
  // Each is a tuple (owner, name, is_original). An owner of None means the object that is hooked.
  explicit Originals(nb::handle functions);

  bool are_in_place(nb::handle object);

 private:
  struct Function {
    nb::object owner;
    nb::object name;
    nb::object is_original;
    nb::object last_seen;  // Passed is_original, which is too slow to call in every layer.
  };

  std::vector<Function> functions_;
};

// Notes a module's attributes, its arrays and the state of its class, in the module itself.
void remember_settings(nb::handle module);

// False if one has been set, updated or written to since, or if none were noted.
bool has_same_settings(nb::handle module);

}  // namespace mlx_fused
