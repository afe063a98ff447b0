// One launch in the place of the quantized products that share an input, and of their biases. It
// also takes either the RMSNorm before them, or the sum with a residual after a lone one.
#include "csrc/accelerate/rules/projections.h"
#include "csrc/accelerate/step.h"
#include "csrc/mlx_compat/rms_norm.h"

namespace mlx_fused {
namespace {

using namespace experts;

// Our kernel decodes the weights again for each token, so on a GPU stock's matrix products take
// larger steps. On the CPU they have one thread, and are slower at any size.
constexpr size_t kMostTokens = 8;

// The graph that lists the nodes holds them too.
bool has_other_users(const mx::array& x, long users = 1) { return holders_of(x) > users + 1; }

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
  // A sum comes before its product, since the graph is read backwards.
  void add(const mx::array& node) {
    const bool is_sum = is_named(node, "Add");
    if ((!is_sum && !is_named(node, "QuantizedMatmul")) || add_product(node, node, nullptr)) {
      return;
    }
    // Models write the residual first.
    for (size_t side = is_sum ? 2 : 0; side-- > 0;) {
      const mx::array& own = node.inputs()[side];
      if (is_pending(own) && !has_other_users(own) &&
          add_product(node, own, &node.inputs()[1 - side])) {
        return;
      }
    }
  }

  std::vector<Group> all;

 private:
  // Whether `own` is a product, perhaps with a bias. `result` is the same, or has the residual too.
  bool add_product(const mx::array& result, const mx::array& own, const mx::array* residual) {
    const mx::array* bias = added_bias(own);
    const mx::array& product = bias ? own.inputs()[0] : own;
    if (!is_pending(product) || !is_named(product, "QuantizedMatmul") || product.size() == 0) {
      return false;
    }
    const mx::array& x = product.inputs()[0];
    const mx::Stream stream = result.primitive().stream();
    const size_t tokens = product.size() / product.shape(-1);
    ProjectionMatch found;
    if (x.size() == 0 || (bias && has_other_users(product)) ||
        (tokens > kMostTokens && backend_for(stream.device).max_threadgroup_bytes() > 0) ||
        !found.read_dense(Term(product, stream, product.dtype()), tokens)) {
      return false;
    }
    auto [first, end] = by_input_.equal_range(x.id());
    Group* group = nullptr;
    for (; first != end; ++first) {
      Group& other = all[first->second];
      const auto is_it = [&](const mx::array* y) { return y && y->id() == product.id(); };
      if (std::ranges::any_of(other.products, is_it)) {
        return true;
      }
      // A residual may be made of the other products of this input.
      const bool is_open = other.count < kRoles && !residual && !other.inputs[kResidual];
      group = is_open && other.stream == stream ? &other : group;
    }
    if (!group) {
      by_input_.emplace(x.id(), all.size());
      group = &all.emplace_back(Group{&x, stream});
    }
    found.parts[kBias] = bias;
    std::ranges::copy(found.parts, &group->inputs[place_of(kLinearSlots[group->count])]);
    group->inputs[kResidual] = residual;
    group->products[group->count] = &product;
    group->results[group->count++] = &result;
    return true;
  }

  std::unordered_multimap<uintptr_t, size_t> by_input_;
};

// The norm that gave the group's input, if its launch can take that in.
std::optional<RmsNorm> norm_before(const Graph& graph, const Group& group) {
  std::optional<RmsNorm> norm = group.inputs[kResidual] ? std::nullopt : match_rms_norm(*group.x);
  const bool fits = norm && norm->weight && norm->stream == group.stream && graph.has(*group.x);
  return fits ? norm : std::nullopt;
}

void fuse(Step& step, Graph& graph, Group& group) {
  Inputs& inputs = group.inputs;
  NormSettings settings;
  const std::optional<RmsNorm> norm = norm_before(graph, group);
  if (norm) {
    inputs[kX] = &norm->input;
    inputs[kNorm] = &*norm->weight;
    settings = {norm->eps, has_other_users(*group.x, group.count)};
  }
  Arrays found, put;
  try {
    put = linear(inputs, settings, group.stream);
  } catch (const std::invalid_argument& error) {
    return step.declined(kLinear, error.what());
  }
  std::array<int, kRoles> rows = {}, codes = {};
  found.reserve(put.size());
  for (uint32_t i = 0; i < group.count; ++i) {
    found.push_back(*group.results[i]);
    rows[i] = found[i].shape(-1);
    codes[i] = code_of_projection(inputs, kLinearSlots[i]);
  }
  if (settings.keeps_normed) {
    found.push_back(*group.x);
  }
  const int width = group.x->shape(-1);
  const nb::object why = step.refusal(
      kLinear, group.stream, code_of(group.x), group.x->size() > size_t(width), width,
      norm.has_value(), settings.keeps_normed, inputs[kResidual] != nullptr, rows[0], codes[0],
      rows[1], codes[1], rows[2], codes[2], rows[3], codes[3]);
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
  for (Group& group : groups.all) {
    fuse(step, graph, group);
  }
}

bool suits(size_t sequences, size_t tokens) {
  return sequences * tokens <= kMostTokens || mx::default_device() == mx::Device::cpu;
}

}  // namespace

const Rule kLinear = {"linear", {}, rewrite, suits};

}  // namespace mlx_fused
