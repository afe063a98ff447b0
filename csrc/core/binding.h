// What the bindings of every family share. python/mlx_fused gives the ops their names, defaults and
// docstrings, and passes every argument by position.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/typing.h>

#include "csrc/core/primitive.h"

namespace mlx_fused {

namespace nb = nanobind;

using Any = nb::handle;

// The types only serve the generated stub.
template <typename... Types>
using Tuple = nb::typed<nb::tuple, Types...>;

// Hands out a primitive's outputs in order, as Python objects.
class Results {
 public:
  explicit Results(Arrays outputs) : outputs_(std::move(outputs)) {}

  nb::object array() { return nb::cast(std::move(outputs_[next_++])); }

  // A quantized pool is a tuple again.
  nb::object pool(bool quantized) {
    return quantized ? tuple({array(), array(), array()}) : array();
  }

  // A braced list is evaluated in order, which function arguments are not.
  static nb::tuple tuple(std::initializer_list<nb::object> items) {
    nb::tuple result = nb::steal<nb::tuple>(PyTuple_New(Py_ssize_t(items.size())));
    if (!result.is_valid()) {
      throw nb::python_error();
    }
    Py_ssize_t i = 0;
    for (const nb::object& item : items) {
      PyTuple_SET_ITEM(result.ptr(), i++, item.inc_ref().ptr());
    }
    return result;
  }

 private:
  Arrays outputs_;
  size_t next_ = 0;
};

// Every argument may be None, so that Arguments and not nanobind reports it.
template <typename Result, typename... Parameters>
void define_op(nb::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, function, (void(sizeof(Parameters)), nb::arg().none())...);
}

}  // namespace mlx_fused
