#include "csrc/accelerate/changes.h"

#include "csrc/accelerate/watch.h"
#include "csrc/core/arguments.h"

namespace mlx_fused {
namespace {

nb::handle settings_name() {
  static const nb::handle name = interned("_mlx_fused_settings");
  return name;
}

// A module keeps its arrays as the items of a dict, and the rest as ordinary attributes.
template <typename Visit>
void for_each_setting(nb::handle module, Visit visit) {
  for (const nb::dict& settings : {attributes_of(module), nb::borrow<nb::dict>(module)}) {
    for (const auto& [name, value] : settings) {
      if (!name.is(settings_name())) {
        visit(name);
        visit(value);
      }
    }
  }
}

// Python gives a class a new number whenever it or one of its bases is changed. The number is
// assigned by the next look-up of an attribute.
unsigned long version_of_class(nb::handle module) { return Py_TYPE(module.ptr())->tp_version_tag; }

}  // namespace

Originals::Originals(nb::handle functions) {
  for (nb::handle function : functions) {
    // Python's cache of methods serves only interned names.
    const nb::handle name = interned(nb::borrow<nb::str>(function[1]).c_str());
    functions_.push_back({function[0], nb::borrow(name), function[2], {}});
  }
}

bool Originals::are_in_place(nb::handle object) {
  for (Function& function : functions_) {
    nb::object found =
        nb::getattr(function.owner.is_none() ? object : function.owner, function.name, nb::none());
    if (function.owner.is_none()) {
      if (!PyMethod_Check(found.ptr()) || PyMethod_GET_SELF(found.ptr()) != object.ptr()) {
        return false;
      }
      found = nb::borrow(PyMethod_GET_FUNCTION(found.ptr()));
    }
    if (!found.is(function.last_seen)) {
      if (!nb::cast<bool>(function.is_original(found))) {
        return false;
      }
      function.last_seen = std::move(found);
    }
  }
  return true;
}

// A write to an array points its handle at a new node, so an array is noted through a second
// handle.
void remember_settings(nb::handle module) {
  nb::list settings;
  for_each_setting(module, [&](nb::handle value) {
    const mx::array* x = as_array(value);
    settings.append(x ? nb::cast(mx::array(*x)) : nb::borrow(value));
  });
  settings.append(version_of_class(module));
  attributes_of(module)[settings_name()] = settings;
}

bool has_same_settings(nb::handle module) {
  PyObject* settings = PyDict_GetItem(attributes_of(module).ptr(), settings_name().ptr());
  if (!settings) {
    return false;
  }
  const Py_ssize_t count = PyList_GET_SIZE(settings) - 1;
  Py_ssize_t next = 0;
  bool same = true;
  for_each_setting(module, [&](nb::handle value) {
    const nb::handle noted = next < count ? PyList_GET_ITEM(settings, next) : Py_None;
    ++next;
    if (!noted.is(value)) {
      const mx::array* before = as_array(noted);
      const mx::array* now = as_array(value);
      same = same && before && now && before->id() == now->id();
    }
  });
  return same && next == count &&
      PyLong_AsUnsignedLong(PyList_GET_ITEM(settings, count)) == version_of_class(module);
}

}  // namespace mlx_fused
