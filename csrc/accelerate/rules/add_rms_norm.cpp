// One op in the place of the sum with the residual, and of the norm that follows it.
#include "csrc/accelerate/step.h"
#include "csrc/mlx_compat/rms_norm.h"
#include "csrc/ops/moe/ops.h"

namespace mlx_fused {
namespace {

void fuse(Step& step, Graph& graph, const mx::array& normed) {
  if (normed.ndim() != 3 || normed.shape(1) > kMostNewTokens || normed.size() == 0) {
    return;
  }
  const std::optional<RmsNorm> norm = match_rms_norm(normed);
  if (!norm || !norm->weight || !is_pending(norm->input) || !is_named(norm->input, "Add")) {
    return;
  }
  const mx::array& sum = norm->input;
  if (sum.primitive().stream() != norm->stream || !graph.has(sum)) {
    return;
  }
  Arrays put;
  try {
    // Models write the residual first, and the op can take over its buffer.
    put =
        moe::add_rms_norm(sum.inputs()[1], sum.inputs()[0], *norm->weight, norm->eps, norm->stream);
  } catch (const std::invalid_argument& error) {
    return step.declined(kAddRmsNorm, error.what());
  }
  const nb::object why = step.refusal(kAddRmsNorm, norm->stream, code_of(&sum), sum.shape(-1));
  if (!why.is_none()) {
    step.declined(kAddRmsNorm, why);
  } else if (graph.replace({sum, normed}, std::move(put))) {
    step.applied(kAddRmsNorm);
  }
}

void rewrite(Step& step, Graph& graph) {
  graph.visit_backwards([&](const mx::array& node) { fuse(step, graph, node); });
}

bool suits(size_t, size_t tokens) { return tokens <= kMostNewTokens; }

}  // namespace

const Rule kAddRmsNorm = {"add_rms_norm", {}, rewrite, suits};

}  // namespace mlx_fused
