// The __call__ methods that accelerate gives to attention, RoPE and norm modules.
//
// While an attention module runs, its norm and RoPE modules return lazy ops of this library, and
// its cache's update_and_fetch is one that fuses those. At any other time they all run stock.
#include "csrc/accelerate/watch.h"
#include "csrc/python/arguments.h"
#include "csrc/python/module.h"
#include "csrc/rope/lineage.h"
#include "mlx/ops.h"

namespace mlx_fused {
namespace {

nb::object state_of(nb::handle module) {
  static const nb::handle name = interned("_mlx_fused");
  return module.attr(name);
}

// `args` begins with the module.
nb::object call_stock(nb::handle stock, const nb::args& args, const nb::kwargs& kwargs) {
  static const nb::handle name = interned("__call__");
  PyObject* result = PyObject_Call(nb::getattr(stock, name).ptr(), args.ptr(), kwargs.ptr());
  if (!result) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

// Gives caches a fused update_and_fetch for as long as it lives.
class PatchedCaches {
 public:
  // `updates` maps each class of cache to its fused update, and a container of caches to None.
  explicit PatchedCaches(nb::handle updates) : updates_(updates) {}

  ~PatchedCaches() {
    for (const nb::object& cache : patched_) {
      if (PyObject_SetAttr(cache.ptr(), name().ptr(), nullptr) != 0) {
        PyErr_Clear();  // A nested attention module has removed it already.
      }
    }
  }

  void add(nb::handle argument) {
    PyObject* update = PyDict_GetItem(updates_.ptr(), argument.type().ptr());
    if (update == Py_None) {
      for (nb::handle cache : argument.attr("caches")) {
        add(cache);
      }
    } else if (update && !is_new(argument)) {
      nb::setattr(argument, name(), nb::steal(PyMethod_New(update, argument.ptr())));
      patched_.push_back(nb::borrow(argument));
    }
  }

  bool empty() const { return patched_.empty(); }

 private:
  // The call that makes a cache's arrays has nothing to fuse with, so all of it runs stock.
  static bool is_new(nb::handle cache) {
    static const nb::handle keys = interned("keys");
    return cache.attr(keys).is_none();
  }

  static nb::handle name() {
    static const nb::handle text = interned("update_and_fetch");
    return text;
  }

  nb::handle updates_;
  std::vector<nb::object> patched_;
};

nb::object call_attention(
    nb::handle stock, nb::handle updates, const nb::args& args, const nb::kwargs& kwargs) {
  PatchedCaches caches(updates);
  if (!is_tracing()) {
    for (nb::handle argument : args) {
      caches.add(argument);
    }
    for (const auto& item : kwargs) {
      caches.add(item.second);
    }
  }
  Watch watch = {nb::borrow<nb::dict>(state_of(args[0])), {}};
  struct Scope {
    Watch* outer;
    ~Scope() { Watch::current = outer; }
  } scope = {std::exchange(Watch::current, caches.empty() ? nullptr : &watch)};
  return call_stock(stock, args, kwargs);
}

// The [B, H, L, D] array that a module was called with, if an attention call is being watched.
const mx::array* watched_heads(const nb::args& args) {
  const mx::array* x = Watch::current && args.size() > 1 ? as_array(args[1]) : nullptr;
  return x && x->ndim() == 4 && !is_tracing() ? x : nullptr;
}

nb::object call_rope(nb::handle stock, const nb::args& args, const nb::kwargs& kwargs) {
  static const nb::handle offset_name = interned("offset");
  static const nb::handle native_name = interned("_native");
  const mx::array* x = watched_heads(args);
  if (x && args.size() + kwargs.size() == 3) {
    const nb::handle given =
        args.size() == 3 ? args[2].ptr() : PyDict_GetItem(kwargs.ptr(), offset_name.ptr());
    if (given.is_valid() && (PyLong_CheckExact(given.ptr()) || as_array(given))) {
      const nb::object rotary = state_of(args[0]).attr(native_name);
      try {
        const Offset offset = Arguments("accelerate").offset(given);
        const mx::array rotated = rotate_heads(*x, nb::cast<const Rotary&>(rotary), offset);
        return Watch::current->rotated.emplace_back(nb::cast(rotated));
      } catch (const std::invalid_argument&) {
        // Stock MLX takes it, or says why not.
      }
    }
  }
  return call_stock(stock, args, kwargs);
}

nb::object call_norm(nb::handle stock, const nb::args& args, const nb::kwargs& kwargs) {
  static const nb::handle weight_name = interned("weight");
  static const nb::handle eps_name = interned("eps");
  const mx::array* x = args.size() + kwargs.size() == 2 ? watched_heads(args) : nullptr;
  const nb::handle stored = x ? PyDict_GetItem(args[0].ptr(), weight_name.ptr()) : nullptr;
  // With another dtype, the stock result would be promoted.
  if (const mx::array* weight = stored.is_valid() ? as_array(stored) : nullptr;
      weight && weight->dtype() == x->dtype()) {
    const double shift = nb::cast<double>(state_of(args[0]));
    const mx::array gain = shift == 0 ? *weight : mx::add(mx::array(shift, x->dtype()), *weight);
    try {
      return nb::cast(normalize_heads(*x, gain, nb::cast<double>(args[0].attr(eps_name))));
    } catch (const std::invalid_argument&) {
      // Stock MLX takes it, or says why not.
    }
  }
  return call_stock(stock, args, kwargs);
}

// Makes `function` bind to an instance, as a function defined in a class does.
template <typename Function>
nb::object as_method(Function function) {
  return nb::steal(PyInstanceMethod_New(nb::cpp_function(std::move(function)).ptr()));
}

}  // namespace

void define_hooks(nb::module_& module) {
  module.def("attention_call", [](nb::object stock, nb::dict updates) {
    return as_method(
        [=](nb::args a, nb::kwargs k) { return call_attention(stock, updates, a, k); });
  });
  module.def("rope_call", [](nb::object stock) {
    return as_method([=](nb::args a, nb::kwargs k) { return call_rope(stock, a, k); });
  });
  module.def("norm_call", [](nb::object stock) {
    return as_method([=](nb::args a, nb::kwargs k) { return call_norm(stock, a, k); });
  });
}

}  // namespace mlx_fused
