// All that a module holds, as far as a step's graph can depend on it.
#pragma once

#include <bit>
#include <unordered_set>

#include "csrc/core/arguments.h"
#include "csrc/mlx_compat/buffers.h"

namespace mlx_fused {

// It is taken in every replayed step, so it reads Python's containers directly.
class Contents {
 public:
  // `holders`, if it is a list, gets every dict, list and array that the fingerprint covers.
  Contents(nb::handle module, nb::handle holders) : holders_(holders) {
    mix(mx::to_stream({}).index);
    add(module.ptr(), kObjects);
    seen_.clear();
  }

  // It changes with the default stream, and with any array, number, text, class or other object in
  // the module, in its children and in their containers.
  uint64_t fingerprint() const { return fingerprint_; }

  // Its arrays, in an order that the fingerprint fixes.
  size_t count() const { return arrays_.size(); }
  const mx::array& array(size_t index) const { return *nb::inst_ptr<mx::array>(arrays_[index]); }

 private:
  // An object that is no module, such as a config, is looked into. The objects in that are not.
  static constexpr int kObjects = 1;
  static constexpr Py_ssize_t kLongestList = 4096;

  void mix(uint64_t word) {
    fingerprint_ = (fingerprint_ ^ word) * 0x9e3779b97f4a7c15u;
    fingerprint_ ^= fingerprint_ >> 32;
  }

  void list(PyObject* holder) const {
    if (!holders_.is_none()) {
      nb::borrow<nb::list>(holders_).append(nb::handle(holder));
    }
  }

  void add_items(PyObject* dict, int objects) {
    list(dict);
    mix(PyDict_GET_SIZE(dict));
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
      mix(PyUnicode_CheckExact(key) ? PyObject_Hash(key) : 0);
      add(value, objects);
    }
  }

  void add(PyObject* object, int objects) {
    PyTypeObject* type = Py_TYPE(object);
    mix(uintptr_t(type));
    if (type == &PyFloat_Type) {
      return mix(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object)));
    }
    if (type == &PyLong_Type) {
      int overflow = 0;
      return mix(PyLong_AsLongLongAndOverflow(object, &overflow));
    }
    if (type == &PyUnicode_Type) {
      return mix(PyObject_Hash(object));
    }
    if (PyAnySet_Check(object)) {  // A module lists its frozen parameters in one.
      return mix(PySet_GET_SIZE(object));
    }
    if (object == Py_None || type == &PyBool_Type || PyType_Check(object) ||
        PyModule_Check(object)) {
      return mix(uintptr_t(object));
    }
    const bool is_dict = PyDict_Check(object),
               is_list = PyList_Check(object) || PyTuple_Check(object);
    if (const mx::array* x = is_dict || is_list ? nullptr : as_array(object)) {
      list(object);
      arrays_.push_back(nb::borrow(object));
      return mix(x->id());
    }
    if (!is_dict && !is_list) {
      mix(uintptr_t(object));
      if (objects-- == 0) {
        return;
      }
    }
    // Modules may refer to one another in a circle.
    if (Py_REFCNT(object) > 1 && !seen_.insert(object).second) {
      return mix(uintptr_t(object));
    }
    if (is_list) {
      const Py_ssize_t size = PySequence_Fast_GET_SIZE(object);
      mix(size);
      if (PyList_Check(object)) {
        list(object);
      }
      for (Py_ssize_t i = 0; i < std::min(size, kLongestList); ++i) {
        add(PySequence_Fast_GET_ITEM(object, i), objects);
      }
      return;
    }
    if (is_dict) {
      add_items(object, objects);
    }
    if (type->tp_dictoffset != 0) {
      const nb::object attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
      if (!attributes.is_valid()) {
        throw nb::python_error();
      }
      mix(uintptr_t(object));
      add_items(attributes.ptr(), objects);
    }
  }

  nb::handle holders_;
  uint64_t fingerprint_ = 0;
  std::vector<nb::object> arrays_;  // A handle in C++ would cost each array a miss in the cache.
  std::unordered_set<PyObject*> seen_;
};

}  // namespace mlx_fused
