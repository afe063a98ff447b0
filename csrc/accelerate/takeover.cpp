#include "csrc/accelerate/takeover.h"

#include "csrc/accelerate/attend.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {
namespace {

// Nothing, unless the call is spelt as mlx-lm's and its models' are.
std::optional<StockCall> read_call(
    nb::handle function, const nb::args& args, const nb::kwargs& kwargs, bool quantized) {
  static const nb::handle names[] = {
      interned("scale"), interned("mask"), interned("sinks"), interned("bits"),
      interned("group_size")};
  if (args.size() != 3) {
    return std::nullopt;
  }
  StockCall call = {function, kwargs, args[0], args[1], args[2], {}};
  size_t found = 0;
  const auto take = [&](nb::handle name, nb::handle& to) {
    if (PyObject* value = PyDict_GetItem(kwargs.ptr(), name.ptr())) {
      to = value;
      ++found;
    }
  };
  take(names[0], call.scale);
  take(names[1], call.mask);
  if (quantized) {
    take(names[3], call.bits);
    take(names[4], call.group_size);
  } else {
    take(names[2], call.sinks);
  }
  return found == kwargs.size() && call.scale.is_valid() ? std::optional(call) : std::nullopt;
}

}  // namespace

Takeover::Function::Function(Takeover& takeover, nb::handle described, bool quantized)
    : module(attributes_of(described[0])),
      name(nb::borrow(interned(nb::borrow<nb::str>(described[1]).c_str()))),
      original(nb::make_tuple(described)) {
  stand_in = nb::cpp_function([=, this, &takeover](nb::args args, nb::kwargs kwargs) {
    if (Watch* watch = Watch::current; watch && watch->attends && !is_tracing()) {
      if (const std::optional<StockCall> call = read_call(stock, args, kwargs, quantized); !call) {
        watch->note_attention("it gives attention other arguments than mlx-lm does");
      } else if (std::optional<mx::array> out = attend(*watch, takeover.masks_, *call)) {
        return nb::cast(std::move(*out));
      }
    }
    return stock(*args, **kwargs);
  });
}

Takeover::Takeover(nb::handle plain, nb::handle quantized, nb::object make_mask)
    : functions_{{*this, plain, false}, {*this, quantized, true}}, masks_(std::move(make_mask)) {}

Takeover::Scope::Scope(Takeover& takeover) : takeover_(takeover) {
  if (takeover.scopes_ == 0) {
    // Asking may run Python, and so let another thread in. Nothing after it does.
    const bool originals[] = {
        takeover.functions_[0].original.are_in_place({}),
        takeover.functions_[1].original.are_in_place({})};
    for (size_t i = 0; takeover.scopes_ == 0 && i < 2; ++i) {
      Function& function = takeover.functions_[i];
      function.is_replaced = originals[i];
      if (originals[i]) {
        function.stock = function.module[function.name];
        function.module[function.name] = function.stand_in;
      }
    }
  }
  ++takeover.scopes_;
}

Takeover::Scope::~Scope() {
  if (--takeover_.scopes_ > 0) {
    return;
  }
  for (Function& function : takeover_.functions_) {
    if (PyDict_GetItem(function.module.ptr(), function.name.ptr()) == function.stand_in.ptr()) {
      PyDict_SetItem(function.module.ptr(), function.name.ptr(), function.stock.ptr());
    }
  }
}

}  // namespace mlx_fused
