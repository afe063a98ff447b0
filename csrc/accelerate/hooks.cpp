// The __call__ methods that accelerate gives to attention, RoPE and norm modules.
//
// While an attention module runs, its norm and RoPE modules return lazy ops of this library, and
// its cache's update_and_fetch is one that fuses those, and stock attention has a stand-in. At any
// other time they all run stock.
#include <algorithm>

#include "csrc/accelerate/binding.h"
#include "csrc/accelerate/changes.h"
#include "csrc/accelerate/takeover.h"
#include "csrc/accelerate/watch.h"
#include "csrc/core/arguments.h"
#include "csrc/mlx_compat/graph.h"
#include "csrc/ops/rope/ops.h"

namespace mlx_fused {
namespace {

// None if the module was given a hooked class by other means than accelerate.
nb::object state_of(nb::handle module) {
  static const nb::handle name = interned("_mlx_fused");
  return nb::getattr(module, name, nb::none());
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

// A class of cache.
struct CacheClass {
  nb::object type;
  nb::object fused_update;  // None for a container of caches, and True for the paged cache.
  Originals originals;
};

// Gives caches a fused update_and_fetch for as long as it lives.
class FusedCaches {
 public:
  FusedCaches(std::vector<CacheClass>& classes, Watch& watch, bool may_fuse)
      : classes_(classes), watch_(watch), may_fuse_(may_fuse) {}

  ~FusedCaches() {
    for (const auto& [attributes, method] : installed_) {
      if (PyDict_GetItem(attributes.ptr(), name().ptr()) == method.ptr()) {
        PyDict_DelItem(attributes.ptr(), name().ptr());
      }
    }
  }

  void add(nb::handle argument) {
    const auto known = std::ranges::find_if(
        classes_, [&](const CacheClass& one) { return one.type.is(argument.type()); });
    if (known == classes_.end()) {
      return;
    }
    if (known->fused_update.is_none()) {
      for (nb::handle cache : argument.attr("caches")) {
        add(cache);
      }
    } else if (known->fused_update.ptr() == Py_True) {
      watch_.has_cache = watch_.is_paged = true;
      watch_.fuses |= may_fuse_ && !prefers_stock(true, 0);
    } else {
      watch_.has_cache = true;
      if (may_fuse_ && !prefers_stock(false, watch_.slower.is_valid() ? bits_of(argument) : 0)) {
        add_cache(argument, *known);
      }
    }
  }

  // Why the module is not fused, unless the update of a cache says otherwise.
  const char* obstacle() const { return watch_.fuses ? "it does not update its cache" : obstacle_; }

 private:
  static int64_t bits_of(nb::handle cache) {
    return nb::cast<int64_t>(nb::getattr(cache, "bits", nb::int_(0)));
  }

  bool prefers_stock(bool paged, int64_t bits) {
    const bool slower = watch_.prefers_stock("rope", paged, bits);
    obstacle_ = slower ? Watch::kSlower : obstacle_;
    return slower;
  }

  void add_cache(nb::handle cache, CacheClass& known) {
    static const nb::handle keys = interned("keys");
    nb::dict attributes = attributes_of(cache);
    PyObject* own = PyDict_GetItem(attributes.ptr(), name().ptr());
    if (own && PyMethod_Check(own) && PyMethod_GET_FUNCTION(own) == known.fused_update.ptr()) {
      watch_.fuses = true;  // An attention module around this one has installed it.
    } else if (!known.originals.are_in_place(cache)) {
      obstacle_ = "the update of its cache is patched";
    } else if (cache.attr(keys).is_none()) {
      obstacle_ = "its cache is empty";  // The call that makes its arrays has nothing to fuse with.
    } else {
      nb::object method = nb::steal(PyMethod_New(known.fused_update.ptr(), cache.ptr()));
      attributes[name()] = method;
      installed_.emplace_back(std::move(attributes), std::move(method));
      watch_.fuses = true;
    }
  }

  static nb::handle name() {
    static const nb::handle text = interned("update_and_fetch");
    return text;
  }

  std::vector<CacheClass>& classes_;
  Watch& watch_;
  bool may_fuse_;
  std::vector<std::pair<nb::dict, nb::object>> installed_;
  const char* obstacle_ = "it is given no cache of a known class";
};

struct AttentionHook {
  nb::object call(const nb::args& args, const nb::kwargs& kwargs) {
    static const nb::handle trial_name = interned("trial");
    static const nb::handle no_attention_name = interned("no_attention");
    static const nb::handle no_fusion_name = interned("no_fusion");
    static const nb::handle slower_name = interned("slower");
    Watch watch;
    bool may_fuse = true;
    if (const nb::object status = state_of(args[0]); PyDict_Check(status.ptr())) {
      watch.status = nb::borrow<nb::dict>(status);
      watch.trial = nb::borrow(PyDict_GetItem(status.ptr(), trial_name.ptr()));
      watch.slower = nb::borrow(PyDict_GetItem(status.ptr(), slower_name.ptr()));
      watch.attends = !PyDict_GetItem(status.ptr(), no_attention_name.ptr());
      may_fuse = !PyDict_GetItem(status.ptr(), no_fusion_name.ptr());
    }
    const bool tracing = is_tracing();
    struct Scope {
      Watch* outer;
      ~Scope() { Watch::current = outer; }
    } scope = {std::exchange(Watch::current, tracing ? nullptr : &watch)};
    if (tracing) {
      watch.note_obstacle("it runs inside a transform");
      watch.note_attention("it runs inside a transform");
      return call_stock(stock, args, kwargs);
    }

    FusedCaches caches(classes, watch, may_fuse);
    for (nb::handle argument : args) {
      caches.add(argument);
    }
    for (const auto& item : kwargs) {
      caches.add(item.second);
    }
    watch.note_obstacle(caches.obstacle());
    const Takeover::Scope stand_ins(takeover);
    if (watch.is_on_trial()) {
      watch.trial.attr("note_call")(args, kwargs, takeover.is_patched());
    }
    return call_stock(stock, args, kwargs);
  }

  nb::object stock;
  Takeover& takeover;
  std::vector<CacheClass> classes;
};

// What the hooks of RoPE and norm modules share.
struct StandIn {
  // The [B, H, L, D] array that the module was called with, if an attention call is being watched
  // and the module still computes what its state says.
  const mx::array* watched_heads(const nb::args& args) {
    const mx::array* x =
        Watch::current && Watch::current->fuses && args.size() > 1 ? as_array(args[1]) : nullptr;
    const bool stands_in = x && x->ndim() == 4 && !is_tracing() &&
        originals.are_in_place(args[0]) &&
        (has_same_settings(args[0]) || nb::cast<bool>(read_again(args[0])));
    return stands_in ? x : nullptr;
  }

  nb::object stock;
  Originals originals;
  nb::object read_again;  // Renews a module's state, or else unhooks it and returns False.
};

nb::object call_rope(StandIn& hook, const nb::args& args, const nb::kwargs& kwargs) {
  static const nb::handle offset_name = interned("offset");
  static const nb::handle native_name = interned("_native");
  const mx::array* x = hook.watched_heads(args);
  if (x && args.size() + kwargs.size() == 3) {
    const nb::handle given =
        args.size() == 3 ? args[2].ptr() : PyDict_GetItem(kwargs.ptr(), offset_name.ptr());
    if (given.is_valid() && (PyLong_CheckExact(given.ptr()) || as_array(given))) {
      const nb::object rotary = state_of(args[0]).attr(native_name);
      try {
        const mx::array* each = PyLong_CheckExact(given.ptr()) ? nullptr : as_array(given);
        const rope::Offset offset = {
            each ? 0 : Arguments("accelerate").integer("offset", given), each};
        const auto& native = nb::cast<const rope::Rotary&>(rotary);
        const mx::array rotated = rope::rotate_heads(*x, native, offset);
        Watch::current->note_use("rotation", *x, native.settings.dims, native.settings.traditional);
        return Watch::current->rotated.emplace_back(nb::cast(rotated));
      } catch (const std::invalid_argument&) {
        // Stock MLX takes it, or says why not.
      }
    }
  }
  return call_stock(hook.stock, args, kwargs);
}

nb::object call_norm(StandIn& hook, const nb::args& args, const nb::kwargs& kwargs) {
  static const nb::handle weight_name = interned("weight");
  static const nb::handle eps_name = interned("eps");
  const mx::array* x = args.size() + kwargs.size() == 2 ? hook.watched_heads(args) : nullptr;
  const nb::handle stored = x ? PyDict_GetItem(args[0].ptr(), weight_name.ptr()) : nullptr;
  // With another dtype, the stock result would be promoted.
  if (const mx::array* weight = stored.is_valid() ? as_array(stored) : nullptr;
      weight && weight->dtype() == x->dtype()) {
    const double shift = nb::cast<double>(state_of(args[0]));
    const mx::array gain = shift == 0 ? *weight : mx::add(mx::array(shift, x->dtype()), *weight);
    try {
      mx::array normed = rope::normalize_heads(*x, gain, nb::cast<double>(args[0].attr(eps_name)));
      Watch::current->note_use("norm", *x);
      return nb::cast(std::move(normed));
    } catch (const std::invalid_argument&) {
      // Stock MLX takes it, or says why not.
    }
  }
  return call_stock(hook.stock, args, kwargs);
}

// Makes `function` bind to an instance, as a function defined in a class does.
template <typename Function>
nb::object as_method(Function function) {
  // functools.wraps needs a qualified name, which only a function with a scope has. If it stayed
  // in that scope, the next one would become its overload.
  static const nb::handle scope = PyModule_New("mlx_fused._ext");
  const nb::object named =
      nb::cpp_function(std::move(function), nb::name("__call__"), nb::scope(scope));
  nb::delattr(scope, "__call__");
  return nb::steal(PyInstanceMethod_New(named.ptr()));
}

template <nb::object kCall(StandIn&, const nb::args&, const nb::kwargs&)>
nb::object stand_in_call(nb::object stock, nb::handle originals, nb::object read_again) {
  auto hook = std::make_shared<StandIn>(StandIn{stock, Originals(originals), read_again});
  return as_method([hook](nb::args args, nb::kwargs kwargs) { return kCall(*hook, args, kwargs); });
}

// Each of `cache_classes` is a tuple of the members of a CacheClass.
// The rest are the arguments of the one Takeover.
nb::object attention_call(
    nb::object stock,
    nb::handle cache_classes,
    nb::handle plain,
    nb::handle quantized,
    nb::object make_mask) {
  static Takeover& takeover = *new Takeover(plain, quantized, make_mask);
  auto hook = std::make_shared<AttentionHook>(AttentionHook{stock, takeover, {}});
  for (nb::handle one : cache_classes) {
    hook->classes.push_back({one[0], one[1], Originals(one[2])});
  }
  return as_method([hook](nb::args args, nb::kwargs kwargs) { return hook->call(args, kwargs); });
}

}  // namespace

void define_hooks(nb::module_& module) {
  module.def("attention_call", attention_call);
  module.def("rope_call", stand_in_call<call_rope>);
  module.def("norm_call", stand_in_call<call_norm>);
  module.def("remember_settings", remember_settings);
}

}  // namespace mlx_fused
