// One launch in the place of the quantized products that share an input, and of their biases.
#include "csrc/accelerate/rules/projections.h"
#include "csrc/accelerate/step.h"

namespace mlx_fused {
namespace {

using namespace experts;

// Our kernel decodes the weights again for each token, so on a GPU stock's matrix products take
// larger steps. On the CPU they have one thread, and are slower at any size.
constexpr size_t kMostTokens = 8;

// The pointers are into the graph.
struct Group {
  const mx::array* x;
  mx::Stream stream;
  std::array<const mx::array*, kRoles> products = {}, results = {};
  Inputs inputs = {x};
  uint32_t count = 0;
};

class Groups {
 public:
  // Takes a product, or its sum with a bias. That comes first, since the graph is read backwards.
  void add(const mx::array& result) {
    const mx::array* bias = added_bias(result);
    const mx::array& product = bias ? result.inputs()[0] : result;
    if (!is_pending(product) || !is_named(product, "QuantizedMatmul") || product.size() == 0) {
      return;
    }
    const mx::array& x = product.inputs()[0];
    const mx::Stream stream = result.primitive().stream();
    const size_t tokens = product.size() / product.shape(-1);
    ProjectionMatch found;
    if (x.size() == 0 || (bias && holders_of(product) > 2) ||
        (tokens > kMostTokens && backend_for(stream.device).max_threadgroup_bytes() > 0) ||
        !found.read_dense(Term(product, stream, product.dtype()), tokens)) {
      return;
    }
    auto [first, end] = by_input_.equal_range(x.id());
    Group* group = nullptr;
    for (; first != end; ++first) {
      Group& own = all[first->second];
      const auto is_it = [&](const mx::array* y) { return y && y->id() == product.id(); };
      if (std::ranges::any_of(own.products, is_it)) {
        return;
      }
      group = own.count < kRoles && own.stream == stream ? &own : group;
    }
    if (!group) {
      by_input_.emplace(x.id(), all.size());
      group = &all.emplace_back(Group{&x, stream});
    }
    found.parts[kBias] = bias;
    std::ranges::copy(found.parts, &group->inputs[place_of(kLinearSlots[group->count])]);
    group->products[group->count] = &product;
    group->results[group->count++] = &result;
  }

  std::vector<Group> all;

 private:
  std::unordered_multimap<uintptr_t, size_t> by_input_;
};

void fuse(Step& step, Graph& graph, const Group& group) {
  Arrays found, put;
  try {
    put = linear(group.inputs, group.stream);
  } catch (const std::invalid_argument& error) {
    return step.declined(kLinear, error.what());
  }
  std::array<int, kRoles> rows = {}, codes = {};
  for (uint32_t i = 0; i < group.count; ++i) {
    found.push_back(*group.results[i]);
    rows[i] = found[i].shape(-1);
    codes[i] = code_of_projection(group.inputs, kLinearSlots[i]);
  }
  const int width = group.x->shape(-1);
  const nb::object why = step.refusal(
      kLinear, group.stream, code_of(group.x), group.x->size() > size_t(width), width, rows[0],
      codes[0], rows[1], codes[1], rows[2], codes[2], rows[3], codes[3]);
  if (!why.is_none()) {
    step.declined(kLinear, why);
  } else if (graph.replace(found, std::move(put))) {
    step.applied(kLinear);
  } else {
    step.declined(kLinear, "products of one input depend on one another");
  }
}

void rewrite(Step& step, Graph& graph) {
  Groups groups;
  graph.visit_backwards([&](const mx::array& node) { groups.add(node); });
  for (const Group& group : groups.all) {
    fuse(step, graph, group);
  }
}

}  // namespace

const Rule kLinear = {"linear", {}, rewrite};

}  // namespace mlx_fused
