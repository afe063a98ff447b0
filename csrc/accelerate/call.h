// A call of a stock function or of a module, as Python makes it.
#pragma once

#include <algorithm>
#include <array>

#include "csrc/core/arguments.h"

namespace mlx_fused {

struct PythonCall {
  nb::object run() const {
    PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
    return result ? nb::steal(result) : throw nb::python_error();
  }

  // The arguments for these parameters, with None for those that were left out. Nothing if the call
  // has any other.
  template <size_t N>
  std::optional<std::array<nb::handle, N>> read(
      const std::string_view (&parameters)[N], size_t most_positional = N) const {
    std::array<nb::handle, N> found;
    for (size_t i = 0; i < N; ++i) {
      found[i] = i < args.size() ? args[i] : nb::handle(Py_None);
    }
    for (const auto& [name, value] : kwargs) {
      const std::string_view text = nb::borrow<nb::str>(name).c_str();
      const size_t at = std::ranges::find(parameters, text) - parameters;
      if (at == N) {
        return std::nullopt;
      }
      found[at] = value;
    }
    return args.size() <= most_positional ? std::optional(found) : std::nullopt;
  }

  nb::handle function;
  const nb::tuple& args;
  const nb::dict& kwargs;
};

}  // namespace mlx_fused
