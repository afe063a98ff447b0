#include "csrc/ops/blocks/primitive.h"

#include "csrc/core/checks.h"
#include "csrc/core/forward_only.h"
#include "csrc/core/planning.h"
#include "csrc/mlx_compat/graph.h"
#include "csrc/ops/blocks/plan.h"
#include "csrc/paged/ordering.h"
#include "csrc/paged/overlap.h"

namespace mlx_fused::blocks {
namespace {

// In MLX's graph each output lists every input, so a call's cost grows with the square of this.
constexpr size_t kMaxArrays = 2048;
constexpr int kMaxPairs = 1 << 23;
constexpr size_t kMaxBlockBytes = 1 << 30;

static_assert(kBuffers <= kMaxBindings);
static_assert(sizeof(Buffers) == kBuffers * sizeof(void*));

// Where an array is in the caller's list.
struct Origin {
  uint32_t pool;
  int part;  // In its triple, or -1.

  bool operator==(const Origin&) const = default;
};

// Inputs: sources, targets, the arrays of the pools, and then arrays that it only has to wait for.
class CopyBlocks : public ForwardOnly<PoolWriter> {
 public:
  CopyBlocks(mx::Stream stream, std::vector<Origin> origins)
      : ForwardOnly(stream, kOp, "writes its pools in place"), origins_(std::move(origins)) {}

  DEFINE_NAME(CopyBlocks)

  bool is_equivalent(const mx::Primitive& other) const override {
    return origins_ == static_cast<const CopyBlocks&>(other).origins_;
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    const mx::array& sources = inputs[kSources];
    check_index_dtype(kOp, "sources", sources);
    check_rank(kOp, "sources", sources, 1, "[pairs]");
    check_index_dtype(kOp, "targets", inputs[kTargets]);
    check_shape(kOp, "targets", inputs[kTargets], sources.shape(), "as sources has");
    if (sources.shape(0) > kMaxPairs) {
      refuse(kOp, "sources must have at most 2^23 elements, but got ", sources.shape(0));
    }
    std::vector<mx::Shape> shapes;
    for (size_t i = kFirstPool; i < end_of_pools(); ++i) {
      check_pool(inputs, i);
      shapes.push_back(inputs[i].shape());
    }
    return shapes;
  }

  const mx::array* pool_of(size_t output, const Arrays& inputs) const override {
    return &inputs[kFirstPool + output];
  }

  bool is_idle(const Arrays& inputs) const override { return inputs[kSources].size() == 0; }

  std::string name_of(size_t input) const {
    if (input < kFirstPool) {
      return input == kSources ? "sources" : "targets";
    }
    const auto [pool, part] = origins_[input - kFirstPool];
    const std::string name = "pools[" + std::to_string(pool) + "]";
    return part < 0 ? name : name + "[" + std::to_string(part) + "]";
  }

 private:
  size_t end_of_pools() const { return kFirstPool + origins_.size(); }

  void check_pool(const Arrays& inputs, size_t i) const {
    const mx::array& x = inputs[i];
    if (x.ndim() < 1 || x.ndim() > kBlockAxes + 1) {
      refuse(kOp, name_of(i), " must have from 1 to 5 dimensions, but got shape ", x.shape());
    }
    if (x.nbytes() > x.shape(0) * kMaxBlockBytes) {
      refuse(kOp, name_of(i), " must have blocks of at most 1 GiB, but got shape ", x.shape());
    }
    if (origins_[i - kFirstPool].part > 0 && x.shape(0) != inputs[i - 1].shape(0)) {
      refuse(
          kOp, name_of(i), " must have the ", inputs[i - 1].shape(0),
          " blocks of the rest of its triple, but got shape ", x.shape());
    }
  }

  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    std::vector<const mx::array*> arrays;
    for (size_t i = 0; i < end_of_pools(); ++i) {
      arrays.push_back(&inputs[i]);
    }
    check_disjoint(kOp, arrays, kFirstPool, [this](size_t i) { return name_of(i); }, backend);
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i].copy_shared_buffer(*pool_of(i, inputs));
    }
    for (size_t first = 0; !is_idle(inputs) && first < outputs.size(); first += kPoolsInLaunch) {
      const size_t count = std::min<size_t>(kPoolsInLaunch, outputs.size() - first);
      launch(backend, inputs, std::span(outputs).subspan(first, count));
    }
  }

  void launch(Backend& backend, const Arrays& inputs, std::span<const mx::array> pools) {
    const Plan plan = plan_copy(inputs[kSources], inputs[kTargets], pools, backend);
    std::array<Binding, kBuffers> bindings = {
        binding(&inputs[kSources], false), binding(&inputs[kTargets], false)};
    for (size_t i = 0; i < pools.size(); ++i) {
      bindings[kFirstPool + i] = binding(&pools[i], true, true);
    }
    backend.launch(
        {.family = "blocks",
         .kernel = "copy_blocks",
         .args = bytes_of(plan.args),
         .bindings = bindings,
         .after = std::span(inputs).subspan(end_of_pools()),
         .grid = plan.grid,
         .work = plan.work},
        stream());
  }

  std::vector<Origin> origins_;
};

}  // namespace

Arrays copy_blocks(
    std::span<const Pool> pools,
    const mx::array& sources,
    const mx::array& targets,
    mx::Stream stream) {
  std::vector<const mx::array*> arrays;
  std::vector<Origin> origins;
  Arrays inputs = {sources, targets};
  for (uint32_t i = 0; i < pools.size(); ++i) {
    const mx::array* parts[] = {pools[i].rows, pools[i].scales, pools[i].biases};
    for (int part = 0; part < 3 && parts[part]; ++part) {
      arrays.push_back(parts[part]);
      inputs.push_back(*parts[part]);
      origins.push_back({i, pools[i].is_quantized() ? part : -1});
    }
  }
  if (arrays.size() > kMaxArrays) {
    refuse(kOp, "pools must hold at most ", kMaxArrays, " arrays, but got ", arrays.size());
  }
  auto primitive = std::make_shared<CopyBlocks>(stream, std::move(origins));
  std::vector<mx::Shape> shapes = primitive->output_shapes(inputs);
  append_dependencies(inputs, arrays);
  const bool tracing = is_tracing();
  Arrays outputs;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (tracing) {
      check_traced_pool(kOp, primitive->name_of(kFirstPool + i).c_str(), *arrays[i]);
    }
    outputs.emplace_back(std::move(shapes[i]), arrays[i]->dtype(), primitive, inputs);
  }
  return as_siblings(std::move(outputs));
}

}  // namespace mlx_fused::blocks
