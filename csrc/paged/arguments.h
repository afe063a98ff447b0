// Reads the Python arguments of an op that takes pools.
#pragma once

#include "csrc/core/arguments.h"
#include "csrc/paged/checks.h"

namespace mlx_fused {

class PoolArguments : public Arguments {
 public:
  using Arguments::Arguments;

  Pool pool(const char* name, nb::handle value) const {
    constexpr const char* kExpected = "an mx.array or the three arrays of mx.quantize";
    if (const mx::array* rows = as_array(value)) {
      return {rows};
    }
    if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) {
      wrong_type(name, kExpected, value);
    }
    const size_t size = nb::len(value);
    const mx::array* parts[3] = {};
    for (size_t i = 0; i < std::min<size_t>(size, 3); ++i) {
      const nb::handle part = PySequence_Fast_GET_ITEM(value.ptr(), i);
      if (!(parts[i] = as_array(part))) {
        throw nb::type_error(message(
                                 op_, name, " must be ", kExpected,
                                 ", but got a sequence that holds a ", nb::inst_name(part).c_str())
                                 .c_str());
      }
    }
    if (size != 3) {
      refuse(
          op_, name, " must be an mx.array or ", kQuantizedFormats, ", but got ", size, " arrays");
    }
    return {parts[0], parts[1], parts[2]};
  }

  std::vector<Pool> pools(const char* name, nb::handle value) const {
    if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) {
      wrong_type(name, "a list of pools", value);
    }
    std::vector<Pool> all;
    for (size_t i = 0, size = nb::len(value); i < size; ++i) {
      const std::string own = std::string(name) + "[" + std::to_string(i) + "]";
      all.push_back(pool(own.c_str(), PySequence_Fast_GET_ITEM(value.ptr(), i)));
    }
    return all;
  }

  bool heads_first(nb::handle layout) const {
    if (!PyUnicode_Check(layout.ptr())) {
      wrong_type("layout", "a str", layout);
    }
    const bool hnd = PyUnicode_CompareWithASCIIString(layout.ptr(), "HND") == 0;
    if (!hnd && PyUnicode_CompareWithASCIIString(layout.ptr(), "NHD") != 0) {
      refuse(op_, "layout must be 'NHD' or 'HND', but got ", nb::repr(layout).c_str());
    }
    return hnd;
  }
};

}  // namespace mlx_fused
