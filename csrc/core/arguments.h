// Reads Python arguments, so that a wrong type is a TypeError that names the op and the argument.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/variant.h>

#include <algorithm>
#include <optional>

#include "csrc/core/errors.h"

namespace mlx_fused {

namespace nb = nanobind;

// Null if `value` is anything else.
inline const mx::array* as_array(nb::handle value) {
  const mx::array* x = nullptr;
  return nb::try_cast(value, x, /* convert = */ false) ? x : nullptr;
}

// Results point into the Python objects, which the caller of a binding keeps alive.
class Arguments {
 public:
  explicit Arguments(const char* op) : op_(op) {}

  const mx::array& array(const char* name, nb::handle value) const {
    const mx::array* x = as_array(value);
    if (!x) {
      wrong_type(name, "an mx.array", value);
    }
    return *x;
  }

  const mx::array* optional_array(const char* name, nb::handle value) const {
    return value.is_none() ? nullptr : &array(name, value);
  }

  int64_t integer(const char* name, nb::handle value, const char* expected = "an int") const {
    // An array has __index__ too, but calling it would evaluate the graph.
    if (!PyLong_CheckExact(value.ptr()) &&
        (PyBool_Check(value.ptr()) || !PyIndex_Check(value.ptr()) || is_array_like(value))) {
      wrong_type(name, expected, value);
    }
    int overflow = 0;
    const long long result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    if (result == -1 && PyErr_Occurred()) {
      throw nb::python_error();
    }
    if (overflow) {
      refuse(op_, name, " must fit in 64 bits, but got ", nb::str(value).c_str());
    }
    return result;
  }

  std::optional<int64_t> optional_integer(const char* name, nb::handle value) const {
    return value.is_none() ? std::nullopt : std::optional(integer(name, value));
  }

  double real(const char* name, nb::handle value) const {
    double result = 0;
    if (!PyFloat_CheckExact(value.ptr()) && (PyBool_Check(value.ptr()) || is_array_like(value))) {
      wrong_type(name, "a number", value);
    }
    if (!nb::try_cast(value, result)) {
      wrong_type(name, "a number", value);
    }
    return result;
  }

  std::optional<double> optional_real(const char* name, nb::handle value) const {
    return value.is_none() ? std::nullopt : std::optional(real(name, value));
  }

  bool flag(const char* name, nb::handle value) const {
    if (!PyBool_Check(value.ptr())) {
      wrong_type(name, "a bool", value);
    }
    return value.ptr() == Py_True;
  }

  // The number of one of the `choices`.
  uint32_t choice(
      const char* name, nb::handle value, std::initializer_list<std::string_view> choices) const {
    if (!PyUnicode_Check(value.ptr())) {
      wrong_type(name, "a str", value);
    }
    const auto found = std::ranges::find(choices, nb::borrow<nb::str>(value).c_str());
    if (found == choices.end()) {
      std::string all;
      for (const std::string_view one : choices) {
        all.append(all.empty() ? "'" : ", '").append(one).append("'");
      }
      refuse(op_, name, " must be one of ", all, ", but got ", nb::repr(value).c_str());
    }
    return uint32_t(found - choices.begin());
  }

  mx::Stream stream(nb::handle value) const {
    mx::StreamOrDevice where;
    if (!value.is_none() && !nb::try_cast(value, where)) {
      wrong_type("stream", "an mx.Stream, an mx.Device or None", value);
    }
    return mx::to_stream(where);
  }

 protected:
  static bool is_array_like(nb::handle value) { return nb::hasattr(value, "__dlpack__"); }

  [[noreturn]] void wrong_type(const char* name, const char* expected, nb::handle value) const {
    throw nb::type_error(
        message(op_, name, " must be ", expected, ", but got ", nb::inst_name(value).c_str())
            .c_str());
  }

  const char* op_;
};

}  // namespace mlx_fused
