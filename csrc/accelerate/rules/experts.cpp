// One op in the place of a layer's experts, their weighted sum, the shared expert and the sum with
// the residual, and another in the place of the router.
#include "csrc/accelerate/rules/activation.h"
#include "csrc/accelerate/rules/projections.h"
#include "csrc/accelerate/rules/router.h"
#include "csrc/accelerate/step.h"

namespace mlx_fused {
namespace {

using namespace experts;

// Our kernels read an expert once for each of its tokens. With more tokens than this, or more for
// the average expert, stock's matrix products are faster.
constexpr size_t kMostTokens = 128, kMostPerExpert = 4;

// The tuning decides for steps with more tokens than this apart.
constexpr size_t kFewTokens = 4;

// Both patterns start at a layer's result, and go back to its input.
struct Match {
  explicit Match(const mx::array& root) : tokens(root.size() / root.shape(-1)), size(root.size()) {}

  // The experts' sum, and then perhaps a shared expert, a residual, or both in that order.
  bool read(const Term& result) {
    return read_routed(result) || result.is_either_way("Add", [&](const Term& a, const Term& b) {
      const auto with_shared = [&](const Term& sum, const Term& shared) {
        return sum.is_private() && read_routed(sum) && read_shared(shared);
      };
      if (!a.is_private()) {
        return false;
      }
      if (read_routed(a)) {
        return read_shared(b) || (inputs[kResidual] = b.native(size));
      }
      return a.is_either_way("Add", with_shared) && (inputs[kResidual] = b.native(size));
    });
  }

  Inputs inputs = {};
  ActivationMatch activation;
  Term x, indices;
  size_t tokens, size, top_k = 1;
  const char* why = nullptr;  // Set once a down projection has been found.

 private:
  void take(uint32_t projection, const ProjectionMatch& found) {
    std::ranges::copy(found.parts, &inputs[place_of(projection)]);
  }

  // MLX makes no node for a sum of one.
  bool read_routed(Term y) {
    inputs = {};
    top_k = 1;
    if (is_reduced(y, "Sum", -2) && y.spans(size) && y.node().shape(-1) * tokens == size) {
      top_k = y.node().inputs()[0].shape(-2);
      y = y.input(0);
    }
    const auto with_weights = [&](const Term& outputs, const Term& weights) {
      inputs[kChosenWeights] = weights.array(tokens * top_k, size / tokens);
      return inputs[kChosenWeights] && read_outputs(outputs);
    };
    return top_k > 0 &&
        (y.is("Multiply") ? y.is_either_way("Multiply", with_weights) : read_outputs(y));
  }

  // From 64 pairs of a token and an expert on, mlx-lm sorts them by expert, and sorts them back.
  bool read_outputs(Term y) {
    const size_t pairs = tokens * top_k, width = size / tokens;
    const auto sorted_from = [&](const Term& order) {
      return order.is("ArgSort") && order.node().ndim() == 1 && order.spans(pairs) ? order.input(0)
                                                                                   : Term();
    };
    Term order;
    const auto unsorted = y.spans(pairs * width) ? match_rows_taken(y, pairs, width) : std::nullopt;
    if (unsorted) {
      y = unsorted->first;
      order = sorted_from(unsorted->second);
    }
    ProjectionMatch down, up, gate;
    if (!down.read_routed(y, pairs, 1) || down.width != width) {
      return false;
    }
    if (!(activation = {}).read(down.input)) {
      why = "its activation is not one that the fused op has";
      return false;
    }
    const auto read_first = [&](ProjectionMatch& own, const Term& result) {
      return own.read_routed(result, pairs, unsorted ? 1 : top_k) && own.indices == down.indices &&
          own.width == down.input_width && own.input_width == width && own.input == up.input;
    };
    if (!read_first(up, activation.up) ||
        (activation.is_gated && !read_first(gate, activation.gate))) {
      why = "its activation is not of plain projections of one input";
      return false;
    }
    x = up.input;
    indices = down.indices;
    if (unsorted) {
      const auto rows = x.spans(pairs * width) ? match_rows_taken(x, pairs, width) : std::nullopt;
      const auto chosen = match_rows_taken(indices, pairs, 1);
      // Dividing unsigned integers gives either node, by the release of MLX.
      if (!rows || !chosen || !sorted_from(order).spans(pairs) || chosen->second != order ||
          !(rows->second.is("FloorDivide") || rows->second.is("Divide")) ||
          rows->second[0] != order || rows->second[1].constant() != double(top_k)) {
        return false;
      }
      x = rows->first;
      indices = chosen->first;
    }
    take(kGate, gate);
    take(kUp, up);
    take(kDown, down);
    return (inputs[kX] = x.native(size)) && (inputs[kChosen] = indices.array(pairs));
  }

  bool read_shared(Term y) {
    const mx::array* logit = nullptr;
    const bool is_private = y.is_private();
    y.is_either_way("Multiply", [&](const Term& gate, const Term& output) {
      return (logit = sigmoid_of(gate).array(tokens, size / tokens)) && (y = output, true);
    });
    ProjectionMatch down, up, gate;
    ActivationMatch own;
    const auto read_first = [&](ProjectionMatch& first, const Term& result) {
      return first.read_shared(result, tokens) && first.width == down.input_width &&
          first.input_width == down.width && first.input == x;
    };
    if (!is_private || !down.read_shared(y, tokens) || down.width * tokens != size ||
        !own.read(down.input) || own != activation || !read_first(up, own.up) ||
        (own.is_gated && !read_first(gate, own.gate))) {
      return false;
    }
    constexpr uint32_t kFirst = kSharedFirst;
    take(kFirst + kGate, gate);
    take(kFirst + kUp, up);
    take(kFirst + kDown, down);
    inputs[kSharedGateLogit] = logit;
    return true;
  }
};

// Whoever holds the model's own indices still gets those, since ours come in another order.
Arrays route(Step& step, const Match& match, mx::Shape shape, mx::Stream stream) {
  const mx::array* weights = match.inputs[kChosenWeights];
  RouterMatch found;
  if (!weights ||
      !found.read(
          match.indices, Term(*weights, stream, match.inputs[kX]->dtype()), match.tokens,
          match.top_k)) {
    step.declined(kRoute, "its router is not one that the fused op has");
    return {};
  }
  Reshaper reshaped(stream);
  shape.back() = int(found.experts);
  for (size_t i = 0; i < found.inputs.size(); ++i) {
    found.inputs[i] = reshaped(found.inputs[i], i ? mx::Shape{shape.back()} : shape);
  }
  Arrays routed;
  try {
    routed = router::route(found.inputs, found.settings, stream);
  } catch (const std::invalid_argument& error) {
    step.declined(kRoute, error.what());
    return {};
  }
  const router::Settings& s = found.settings;
  const nb::object why = step.refusal(
      kRoute, stream, code_of(found.inputs[router::kLogits]), found.experts, s.top_k, s.score,
      s.groups, s.top_groups, s.group_top, code_of(found.inputs[router::kLogitBias]),
      code_of(found.inputs[router::kBias]), code_of(found.inputs[router::kExpertScale]));
  if (!why.is_none()) {
    step.declined(kRoute, why);
    return {};
  }
  return routed;
}

nb::object refusal(const Step& step, const Inputs& in, const Activation& f, mx::Stream stream) {
  constexpr uint32_t kFirst = kSharedFirst;
  const mx::array *up = in[place_of(kUp)], *shared = in[place_of(kFirst + kUp)];
  const auto code = [&](uint32_t projection) { return code_of_projection(in, projection); };
  const int kind = f.is_relu2 ? 2 : f.cubic != 0 ? 1 : f.offset != 0 ? 3 : 0;
  return step.refusal(
      kExperts, stream, code_of(in[kX]), in[kX]->size() > kFewTokens * in[kX]->shape(-1),
      in[kX]->shape(-1), in[kChosen]->shape(-1), up->shape(1), shared ? shared->shape(0) : 0, kind,
      in[kChosenWeights] != nullptr, in[kSharedGateLogit] != nullptr, in[kResidual] != nullptr,
      code(kGate), code(kUp), code(kDown), code(kFirst + kGate), code(kFirst + kUp),
      code(kFirst + kDown));
}

void fuse(Step& step, Graph& graph, const mx::array& root, Match& match) {
  const size_t count = match.inputs[place_of(kUp)]->shape(0);
  if (match.tokens > kMostTokens ||
      (match.tokens > kMostNewTokens && match.tokens * match.top_k > kMostPerExpert * count)) {
    return;
  }
  const mx::Stream stream = root.primitive().stream();
  const Arrays routed = route(step, match, root.shape(), stream);
  Inputs& inputs = match.inputs;
  if (!routed.empty()) {
    inputs[kChosen] = &routed[0];
    inputs[kChosenWeights] = &routed[1];
  }
  Reshaper reshaped(stream);
  for (uint32_t i = 0; i <= kResidual; ++i) {
    mx::Shape shape = root.shape();
    shape.back() = i == kX || i == kResidual ? shape.back()
        : i == kSharedGateLogit              ? 1
                                             : int(match.top_k);
    inputs[i] = reshaped(inputs[i], shape);
  }
  Arrays put;
  try {
    put = {experts::experts(inputs, match.activation.f, stream)};
  } catch (const std::invalid_argument& error) {
    return step.declined(kExperts, error.what());
  }
  if (const nb::object why = refusal(step, inputs, match.activation.f, stream); !why.is_none()) {
    step.declined(kExperts, why);
  } else if (graph.replace({root}, std::move(put))) {
    step.applied(kExperts);
    if (!routed.empty()) {
      step.applied(kRoute);
    }
  }
}

void rewrite(Step& step, Graph& graph) {
  graph.visit_backwards([&](const mx::array& node) {
    if (node.ndim() == 0 || node.size() == 0 || !node.siblings().empty() ||
        !mx::issubdtype(node.dtype(), mx::floating)) {
      return;
    }
    const Term result(node, node.primitive().stream(), node.dtype());
    if (!(result.is("Add") || result.is("Sum") || result.is("Multiply") || result.is("Gather") ||
          is_gathered_product(result)) ||
        !result.is_private()) {
      return;
    }
    if (Match match(node); match.read(result)) {
      fuse(step, graph, node, match);
    } else if (match.why) {
      step.declined(kExperts, match.why);
    } else if (is_gathered_product(result)) {
      step.declined(kExperts, "its experts are not plain projections whose results are summed");
    }
  });
}

bool suits(size_t sequences, size_t tokens) { return sequences * tokens <= kMostTokens; }

}  // namespace

const Rule kExperts = {"experts", {}, rewrite, suits};

// It applies with the experts.
const Rule kRoute = {"route"};

}  // namespace mlx_fused
