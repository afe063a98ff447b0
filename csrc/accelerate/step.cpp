#include "csrc/accelerate/step.h"

#include "csrc/accelerate/binding.h"
#include "csrc/core/binding.h"

namespace mlx_fused {
namespace {

using Positional = nb::typed<nb::tuple, nb::any, nb::ellipsis>;
using Keywords = nb::typed<nb::dict, nb::str, nb::any>;

thread_local Step* running = nullptr;

// Caches lie a few levels deep in a model's arguments, and are never in very long lists.
constexpr int kDeepest = 6, kObjects = 2;
constexpr Py_ssize_t kLongestList = 4096;

// The pending arrays in a value and in its containers, and in the attributes of objects up to so
// many objects deep.
void collect(Arrays& found, nb::handle value, int objects, int depth = 0) {
  static const nb::handle dict_name = PyUnicode_InternFromString("__dict__");
  static const nb::handle no_arrays_name = PyUnicode_InternFromString("_has_no_arrays");
  PyObject* object = value.ptr();
  if (value.is_none() || PyLong_Check(object) || PyUnicode_Check(object) || depth > kDeepest) {
    return;
  }
  if (PyTuple_Check(object) || PyList_Check(object)) {
    for (Py_ssize_t i = 0; i < std::min(PySequence_Fast_GET_SIZE(object), kLongestList); ++i) {
      collect(found, PySequence_Fast_GET_ITEM(object, i), objects, depth + 1);
    }
  } else if (PyDict_CheckExact(object)) {
    for (const auto& item : nb::borrow<nb::dict>(value)) {
      collect(found, item.second, objects, depth + 1);
    }
  } else if (const mx::array* x = as_array(value)) {
    if (is_pending(*x)) {
      found.push_back(*x);
    }
  } else if (objects > 0 && !nb::hasattr(value, no_arrays_name)) {
    collect(found, nb::getattr(value, dict_name, nb::none()), objects - 1, depth);
  }
}

void collect(Arrays& found, const PythonCall& module, int objects) {
  for (size_t i = 1; i < module.args.size(); ++i) {
    collect(found, module.args[i], objects);
  }
  collect(found, module.kwargs, objects);
}

// The sizes are those of the call's first argument, if that is tokens or their embeddings.
bool suits(const Rule& rule, const PythonCall& module) {
  const mx::array* x = module.args.size() > 1 ? as_array(module.args[1]) : nullptr;
  const bool is_known = x && x->ndim() == (mx::issubdtype(x->dtype(), mx::integer) ? 2 : 3);
  return !rule.suits || !is_known || rule.suits(x->shape(0), x->shape(1));
}

// The __call__ of a hooked class. The outermost one hands the call to the module's owner.
nb::object call_hooked(nb::handle function, const Positional& args, const Keywords& kwargs) {
  if (Step* step = Step::current()) {
    return step->call({function, args, kwargs}, false);
  }
  // A module that was given a hooked class by other means than accelerate has none.
  const nb::object owner = nb::getattr(args[0], "_mlx_fused", nb::none());
  return is_tracing() || owner.is_none() ? PythonCall{function, args, kwargs}.run()
                                         : owner(function, args, kwargs);
}

nb::object run_step(
    Any judge,
    Any observer,
    int searched,
    bool has_cache,
    nb::handle function,
    const Positional& args,
    const Keywords& kwargs) {
  return Step(judge, observer, searched, has_cache).call({function, args, kwargs}, true);
}

nb::object call_stand_in(int rule, int number, Any function, nb::args args, nb::kwargs kwargs) {
  const StandIn& stand_in = kRules[rule]->stand_ins[number];
  const PythonCall stock = {function, args, kwargs};
  Step* step = Step::current();
  if (step) {
    step->observe("called", kRules[rule]->name, stand_in.name);
  }
  return step && step->applies_rules() ? stand_in.call(*step, stock) : stock.run();
}

int count_launches(Any value) {
  Arrays roots;
  collect(roots, value, kObjects);
  const Graph graph(roots, [](const mx::array&) { return false; });
  int count = 0;
  for (const mx::array& node : graph.nodes()) {
    count += is_named(node, "Experts") ? 2 : is_launch(node);
  }
  return count;
}

}  // namespace

Step* Step::current() { return is_tracing() ? nullptr : running; }

Step::Step(nb::handle judge, nb::handle observer, int searched, bool has_cache)
    : judge_(judge),
      observer_(observer),
      searched_(searched),
      has_cache_(has_cache),
      outer_(std::exchange(running, this)) {}

Step::~Step() { running = outer_; }

nb::object Step::call(const PythonCall& module, bool is_outermost) {
  std::vector<std::any> outer_notes = std::exchange(notes_, {});
  Arrays own;
  collect(is_outermost ? given_ : own, module, is_outermost ? kObjects : 0);
  std::ranges::sort(is_outermost ? given_ : own, {}, &mx::array::id);
  const auto is_given = [&](const mx::array& x) {
    return std::ranges::binary_search(own, x.id(), {}, &mx::array::id) ||
        std::ranges::binary_search(given_, x.id(), {}, &mx::array::id);
  };
  observe("enter", module.args, module.kwargs);
  nb::object result = module.run();

  std::optional<Graph> graph;
  for (size_t i = 0; i < std::size(kRules); ++i) {
    const Rule* rule = kRules[i];
    // Notes cannot wait for the step's end, since a later layer may evaluate the graph so far.
    const bool is_due = rule->stand_ins.empty()
        ? is_outermost && (searched_ >> i & 1) && (is_on_trial() || suits(*rule, module))
        : !notes_.empty();
    if (rule->rewrite && applies_rules() && is_due) {
      if (!graph) {
        Arrays roots;
        collect(roots, result, kObjects);
        collect(roots, module, kObjects);
        graph.emplace(roots, is_given);
      }
      rule->rewrite(*this, *graph);
    }
  }
  notes_ = std::move(outer_notes);
  observe("leave");
  return result;
}

void define_steps(nb::module_& module) {
  module.def("count_launches", count_launches);
  module.def("call_hooked", call_hooked);
  module.def(
      "call_stand_in", call_stand_in,
      nb::sig("def call_stand_in(*args: object, **kwargs: object) -> object"));
  module.def(
      "run_step", run_step, nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg(), nb::arg());
  module.def("rules", [] {
    nb::typed<nb::dict, nb::str, nb::any> stand_ins;
    for (const Rule* rule : kRules) {
      nb::list own;
      stand_ins[rule->name] = own;
      for (const StandIn& one : rule->stand_ins) {
        own.append(nb::make_tuple(one.module, one.name));
      }
    }
    return stand_ins;
  });
}

}  // namespace mlx_fused
