#include "csrc/accelerate/replay/tape.h"

#include <nanobind/stl/vector.h>

#include <cstring>

#include "csrc/accelerate/binding.h"
#include "csrc/accelerate/graph.h"
#include "csrc/paged/ordering.h"

namespace mlx_fused {
namespace {

void check_node(const mx::array& x) {
  if (is_named(x, "GatherRows")) {
    throw std::invalid_argument("some of its attention is stock, on keys whose number changes");
  }
  if (is_named(x, "RandomBits")) {
    throw std::invalid_argument("it draws random numbers");
  }
}

bool is_same_constant(const mx::array& a, const mx::array& b) {
  return a.id() == b.id() ||
      (a.shape() == b.shape() && a.dtype() == b.dtype() && a.is_available() && b.is_available() &&
       a.flags().row_contiguous && b.flags().row_contiguous &&
       (a.size() == 0 || !std::memcmp(a.data<char>(), b.data<char>(), a.nbytes())));
}

}  // namespace

Tape::Tape(
    const Arrays& outputs, const Arrays& inputs, std::vector<int> free_axes, const Contents& module)
    : free_axes_(std::move(free_axes)) {
  std::unordered_map<uintptr_t, Name> names;
  for (const mx::array& x : inputs) {
    names.emplace(x.id(), Name(kInput, inputs_.size()));
    inputs_.push_back({x.shape(), x.dtype()});
  }
  free_axes_.resize(inputs.size(), -1);
  for (size_t i = 0; i < module.count(); ++i) {
    names.emplace(module.array(i).id(), Name(kWeight, i));
    ids_.push_back(weak_handle(module.array(i)));
  }
  const auto name_of = [&](const mx::array& x) {
    const auto [found, is_new] = names.try_emplace(x.id(), kConstant, constants_.size());
    if (is_new && is_placeholder(x)) {
      throw std::invalid_argument("it computes with a mask of its cache");
    }
    if (is_new) {
      constants_.push_back(x);
    }
    return found->second;
  };
  const Graph graph(outputs, [&](const mx::array& x) { return names.contains(x.id()); });
  uint32_t made = 0;
  for (const mx::array& x : graph.nodes()) {
    check_node(x);
    Node& node = nodes_.emplace_back(Node{x.primitive_ptr(), {}, {}});
    std::ranges::transform(x.inputs(), std::back_inserter(node.inputs), name_of);
    const auto* writer = dynamic_cast<const PoolWriter*>(&x.primitive());
    for (const mx::array& out : x.outputs()) {
      const mx::array* pool = writer ? writer->pool_of(node.outputs.size(), x.inputs()) : nullptr;
      node.outputs.push_back({out.shape(), out.dtype(), pool ? int(pool - x.inputs().data()) : -1});
      names.emplace(out.id(), Name(kMade, made++));
    }
  }
  std::ranges::transform(outputs, std::back_inserter(outputs_), name_of);
}

Arrays Tape::replay(const Arrays& inputs, const Contents& module) const {
  bool fits = inputs.size() == inputs_.size() && module.count() == ids_.size();
  for (size_t i = 0; fits && i < inputs.size(); ++i) {
    mx::Shape shape = inputs[i].shape();
    if (const int axis = free_axes_[i]; axis >= 0 && shape.size() == inputs_[i].shape.size()) {
      shape[axis] = inputs_[i].shape[axis];
    }
    fits = shape == inputs_[i].shape && inputs[i].dtype() == inputs_[i].dtype;
  }
  if (!fits) {
    refuse("accelerate", "The caches have other shapes than this model gives its own");
  }
  Arrays made;
  made.reserve(2 * nodes_.size());
  const Arrays* kinds[] = {&inputs, nullptr, &constants_, &made};
  const auto arrays_of = [&](const std::vector<Name>& names) {
    Arrays arrays;
    arrays.reserve(names.size());
    for (const auto& [kind, number] : names) {
      arrays.push_back(kind == kWeight ? module.array(number) : (*kinds[kind])[number]);
    }
    return arrays;
  };
  for (const Node& node : nodes_) {
    Arrays own = arrays_of(node.inputs), outputs;
    for (const Value& out : node.outputs) {
      mx::Shape shape = out.pool < 0 ? out.shape : own[out.pool].shape();
      const bool is_last = &out == &node.outputs.back();
      (node.outputs.size() == 1 ? made : outputs)
          .emplace_back(
              std::move(shape), out.dtype, node.primitive, is_last ? std::move(own) : own);
    }
    std::ranges::move(as_siblings(std::move(outputs)), std::back_inserter(made));
  }
  return arrays_of(outputs_);
}

bool Tape::operator==(const Tape& other) const {
  const auto is_same = [](const Node& a, const Node& b) {
    return a.inputs == b.inputs && a.outputs == b.outputs &&
        does_the_same(*a.primitive, *b.primitive);
  };
  return inputs_ == other.inputs_ && outputs_ == other.outputs_ &&
      std::ranges::equal(constants_, other.constants_, is_same_constant) &&
      std::ranges::equal(nodes_, other.nodes_, is_same);
}

void define_replay(nb::module_& module) {
  nb::class_<Contents>(module, "Contents")
      .def(nb::init<nb::handle, nb::handle>(), nb::arg(), nb::arg().none() = nb::none())
      .def_prop_ro("fingerprint", &Contents::fingerprint);
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<const Arrays&, const Arrays&, std::vector<int>, const Contents&>())
      .def("replay", &Tape::replay)
      .def("is_same", &Tape::operator==);
  module.def("point_at", [](mx::array& handle, const mx::array& x) { handle = x; });
  module.def("placeholder", [](const std::vector<int>& shape, mx::Dtype dtype) {
    return placeholder({shape.begin(), shape.end()}, dtype);
  });
}

}  // namespace mlx_fused
