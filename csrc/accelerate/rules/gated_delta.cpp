// One op in the place of all that a gated delta layer does between its projections.
#include "csrc/accelerate/rules/formulas.h"
#include "csrc/accelerate/step.h"
#include "csrc/mlx_compat/rms_norm.h"
#include "csrc/ops/delta/op.h"

namespace mlx_fused {
namespace {

using namespace delta;

// A call of mlx-lm's recurrence. Its graph is a custom kernel on Metal, and elsewhere some twenty
// nodes for each token.
struct Recurrence {
  mx::array q, k, v, decay, beta, state, result, next_state;
};

nb::object note_recurrence(Step& step, const PythonCall& stock) {
  nb::object outputs = stock.run();
  const auto given = stock.read({"q", "k", "v", "g", "beta", "state", "mask"});
  // A custom kernel gives a list.
  const bool is_list = PyList_Check(outputs.ptr());
  if (!given || !(is_list || PyTuple_Check(outputs.ptr())) || nb::len(outputs) != 2) {
    return outputs;
  }
  const auto& [q, k, v, g, beta, state, mask] = *given;
  const mx::array* x[] = {as_array(q),          as_array(k),         as_array(v),
                          as_array(g),          as_array(beta),      as_array(state),
                          as_array(outputs[0]), as_array(outputs[1])};
  if (!mask.is_none() || std::ranges::count(x, nullptr) || x[0]->ndim() != 4 || x[2]->ndim() != 4 ||
      x[2]->size() == 0 || x[0]->shape(1) > kMostNewTokens || !is_pending(*x[7])) {
    return outputs;
  }
  // The state may be one of several outputs of its node, and then could not be replaced alone.
  const mx::array next_state = mx::copy(*x[7]);
  step.add_note(Recurrence{*x[0], *x[1], *x[2], *x[3], *x[4], *x[5], *x[6], next_state});
  return nb::make_tuple(outputs[0], next_state);
}

// The norm that `x` is, of rows of `width`. With float32 weights it has that dtype.
std::optional<RmsNorm> norm_of(const Term& x, size_t size, int width, mx::Stream stream) {
  for (const mx::array* result : {x.native(size), x.array(size)}) {
    const std::optional<RmsNorm> norm = result ? match_rms_norm(*result) : std::nullopt;
    if (norm && norm->stream == stream && (!width || norm->input.shape(-1) == width)) {
      return norm;
    }
  }
  return std::nullopt;
}

// The gated norm, found by going back from a node.
struct Ending {
  mx::array result;
  RmsNorm norm;
  mx::array z;
  bool is_sigmoid;
};

std::optional<Ending> match_ending(const mx::array& node, const Term& result) {
  std::optional<Ending> found;
  result.is_either_way("Multiply", [&](const Term& gate, const Term& normed) {
    const bool is_sigmoid = gate.is("Sigmoid");
    const mx::array* z = (is_sigmoid ? gate[0] : silu_of(gate)).array(node.size());
    const auto norm = z ? norm_of(normed, node.size(), 0, node.primitive().stream()) : std::nullopt;
    return norm && norm->weight && (found = {node, *norm, *z, is_sigmoid});
  });
  return found;
}

// What comes before the recurrence, found by going back from its arguments.
class Beginning {
 public:
  Inputs inputs = {};
  Settings settings = {};
  std::array<const mx::array*, kParts> joined = {};  // Each convolution's window and input.

  explicit Beginning(const Recurrence& call)
      : call_(call), stream_(call.next_state.primitive().stream()), reshaped_(stream_) {}

  bool read_convolutions() {
    settings.key_heads = call_.k.shape(2);
    std::optional<RmsNorm> norms[2];
    for (const Part part : {kQueries, kKeys}) {
      const mx::array& x = part == kQueries ? call_.q : call_.k;
      settings.gains[part] = 1;
      const Term normed = term(x).without("Multiply", settings.gains[part]);
      norms[part] = norm_of(normed, x.size(), x.shape(3), stream_);
      if (!norms[part] || norms[part]->weight || norms[part]->eps != norms[0]->eps) {
        return false;
      }
    }
    settings.qk_eps = norms[0]->eps;
    Term parts[] = {term(norms[0]->input), term(norms[1]->input), term(call_.v)};
    const int keys = call_.k.shape(2) * call_.k.shape(3),
              values = call_.v.shape(2) * call_.v.shape(3);
    if (!start_of_cut(parts[0], -1)) {
      return read_convolution(0, parts[0], keys) && read_convolution(1, parts[1], keys) &&
          read_convolution(2, parts[2], values);
    }
    for (int part = 0; part < int(kParts); ++part) {
      const int size = part == kValues ? values : keys;
      if (start_of_cut(parts[part], -1) != part * keys || parts[part].node().shape(-1) != size ||
          !parts[part].spans(rows() * size) || parts[part].input(0) != parts[0].input(0) ||
          parts[part].node().inputs()[0].shape(-1) != 2 * keys + values) {
        return false;
      }
    }
    return read_convolution(0, parts[0].input(0), 2 * keys + values);
  }

  bool read_gates() {
    const int heads = call_.v.shape(2);
    settings.beta_scale = 1;
    const Term b = sigmoid_of(term(call_.beta).without("Multiply", settings.beta_scale));
    const mx::Shape shape = {call_.v.shape(0), call_.v.shape(1), heads};
    inputs[kB] = reshaped_(b.array(rows() * heads), shape);
    const Term decay = term(call_.decay);
    if (!inputs[kB] || call_.beta.shape() != shape || call_.decay.ndim() < 3 || !decay.is("Exp")) {
      return false;
    }
    const Term bounded = decay[0].without("Multiply", settings.lower_bound);
    settings.has_lower_bound = bounded != decay[0];
    if (settings.has_lower_bound) {
      return sigmoid_of(bounded).is_either_way(
          "Multiply", [&](const Term& rate, const Term& step) { return read_decay(rate, step); });
    }
    return decay[0].is_either_way("Multiply", [&](const Term& rate, const Term& step) {
      return rate.is("Negative") && read_decay(rate[0], softplus_of(step));
    });
  }

  void add(const Ending& ending) {
    const mx::Shape& v = call_.v.shape();
    inputs[kZ] =
        ending.z.shape() == v ? &ending.z : reshaped_(&ending.z, {v[0], v[1], v[2] * v[3]});
    inputs[kNormWeight] = &*ending.norm.weight;
    inputs[kState] = &call_.state;
    settings.is_sigmoid_gate = ending.is_sigmoid;
    settings.norm_eps = ending.norm.eps;
  }

  Term term(const mx::array& x) const { return {x, stream_, call_.q.dtype()}; }

 private:
  size_t rows() const { return size_t(call_.v.shape(0)) * call_.v.shape(1); }

  bool read_convolution(int array, const Term& activated, int channels) {
    const Term conv = silu_of(activated);
    const std::vector none = {0}, one = {1};
    if (!conv.is("Convolution") || !conv.spans(rows() * channels) ||
        conv.node().shape() != mx::Shape{call_.v.shape(0), call_.v.shape(1), channels} ||
        conv.state<mx::Convolution>() != std::tuple(one, none, none, one, one, channels, false)) {
      return false;
    }
    const Term both = conv.input(0);
    if (!both.is("Concatenate") || both.node().shape() != conv.node().inputs()[0].shape() ||
        both.state<mx::Concatenate>() != 1 || both.node().inputs().size() != 2) {
      return false;
    }
    joined[array] = &both.node();
    inputs[kWindows + array] = &both.node().inputs()[0];
    inputs[kInputs + array] = &both.node().inputs()[1];
    inputs[kTaps + array] = &conv.node().inputs()[1];
    return true;
  }

  bool read_decay(const Term& rate, const Term& step) {
    const mx::Shape& shape = call_.decay.shape();
    const size_t size = call_.decay.size(), token = size / rows();
    const mx::array* a_log = rate.is("Exp") ? rate[0].array(shape[2], token / shape[2]) : nullptr;
    return a_log && step.is_either_way("Add", [&](const Term& a, const Term& bias) {
      inputs[kALog] =
          a_log->ndim() == 2 && a_log->shape(1) == 1 ? a_log : reshaped_(a_log, {shape[2]});
      inputs[kA] = reshaped_(a.array(size), shape);
      inputs[kDtBias] = reshaped_(bias.array(token), {shape.begin() + 2, shape.end()});
      return inputs[kA] && inputs[kDtBias];
    });
  }

  const Recurrence& call_;
  mx::Stream stream_;
  Reshaper reshaped_;
};

// What may follow a recurrence or a convolution's input, by the id of that array.
struct Uses {
  std::unordered_map<uintptr_t, Ending> endings;
  std::unordered_map<uintptr_t, mx::array> windows;

  void add(const mx::array& node) {
    if (!node.siblings().empty() || node.size() == 0) {
      return;
    }
    const Term own(node, node.primitive().stream(), node.dtype());
    if (const std::optional<int> start = own.is("Slice") ? start_of_cut(own, 1) : std::nullopt) {
      const mx::array& whole = own.node().inputs()[0];
      if (own.spans(node.size()) && *start + own.node().shape(1) == whole.shape(1)) {
        windows.try_emplace(whole.id(), node);
      }
    } else if (std::optional<Ending> ending = match_ending(node, own)) {
      const Term input(ending->norm.input, ending->norm.stream, node.dtype());
      if (const mx::array* x = input.array(node.size())) {
        endings.try_emplace(x->id(), std::move(*ending));
      }
    }
  }
};

// Returns why it cannot.
const char* fuse(Step& step, Graph& graph, const Recurrence& call, const Uses& uses) {
  Beginning match(call);
  if (!match.read_convolutions()) {
    return "its convolution or its norms are not those that the fused op has";
  }
  if (!match.read_gates()) {
    return "its gates are not those that the fused op has";
  }
  const mx::array* result = match.term(call.result).array(call.v.size());
  const auto ending = uses.endings.find(result ? result->id() : 0);
  if (ending == uses.endings.end()) {
    return "a gated RMSNorm does not follow its recurrence";
  }
  match.add(ending->second);
  Arrays found = {ending->second.result, call.next_state}, put;
  for (size_t i = 0; i < kParts && match.joined[i]; ++i) {
    const auto window = uses.windows.find(match.joined[i]->id());
    if (window == uses.windows.end()) {
      return "it does not keep the last inputs of its convolution";
    }
    found.push_back(window->second);
  }
  const mx::Stream stream = call.next_state.primitive().stream();
  try {
    put = gated_delta_step(match.inputs, match.settings, stream);
  } catch (const std::invalid_argument& error) {
    step.declined(kGatedDelta, error.what());
    return nullptr;
  }
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].dtype() != put[i].dtype() || found[i].size() != put[i].size() ||
        (i > 0 && found[i].shape() != put[i].shape()) || found[i].primitive().stream() != stream) {
      return "its results have other shapes or dtypes than the fused op's";
    }
  }
  const Settings& s = match.settings;
  const nb::object why = step.refusal(
      kGatedDelta, stream, code_of(&call.q), s.key_heads, call.v.shape(2), call.k.shape(3),
      call.v.shape(3), match.inputs[kTaps]->shape(1), found.size() > 3, call.decay.ndim() == 4,
      s.has_lower_bound, s.is_sigmoid_gate);
  if (!why.is_none()) {
    step.declined(kGatedDelta, why);
  } else if (graph.replace(found, std::move(put))) {
    step.applied(kGatedDelta);
  } else {
    return "its results are shared, or depend on one another";
  }
  return nullptr;
}

void rewrite(Step& step, Graph& graph) {
  const std::vector<Recurrence*> calls = step.notes<Recurrence>();
  if (calls.empty()) {
    return;
  }
  Uses uses;
  graph.visit_backwards([&](const mx::array& node) { uses.add(node); });
  for (const Recurrence* call : calls) {
    if (const char* why = is_pending(call->next_state) ? fuse(step, graph, *call, uses) : nullptr) {
      step.declined(kGatedDelta, why);
    }
  }
}

constexpr StandIn kStandIns[] = {
    {"mlx_lm.models.gated_delta", "gated_delta_ops", note_recurrence},
    {"mlx_lm.models.gated_delta", "gated_delta_kernel", note_recurrence}};

}  // namespace

const Rule kGatedDelta = {"gated_delta", kStandIns, rewrite};

}  // namespace mlx_fused
