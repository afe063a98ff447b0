// On the CPU, the experts' kernel in the place of any quantized product. Stock's takes one thread,
// and would be most of a step once the experts are fused.
#include "csrc/accelerate/rules/projections.h"
#include "csrc/accelerate/step.h"

namespace mlx_fused {
namespace {

void fuse(Step& step, Graph& graph, const mx::array& y) {
  const mx::Stream stream = y.primitive().stream();
  if (stream.device != mx::Device::cpu || !is_named(y, "QuantizedMatmul") || y.size() == 0 ||
      y.inputs()[0].size() == 0 || backend_for(stream.device).max_threadgroup_bytes() > 0) {
    return;
  }
  ProjectionMatch found;
  if (!found.read_dense(Term(y, stream, y.dtype()), y.size() / y.shape(-1))) {
    return;
  }
  try {
    if (graph.replace({y}, {experts::linear(y.inputs()[0], found.parts, stream)})) {
      step.applied(kLinear);
    }
  } catch (const std::invalid_argument& error) {
    step.declined(kLinear, error.what());
  }
}

void rewrite(Step& step, Graph& graph) {
  graph.visit_backwards([&](const mx::array& node) { fuse(step, graph, node); });
}

}  // namespace

const Rule kLinear = {"linear", {}, rewrite};

}  // namespace mlx_fused
