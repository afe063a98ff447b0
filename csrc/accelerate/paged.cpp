// What a paged cache does in every layer of every step, and what it asks of the graph.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "csrc/accelerate/binding.h"
#include "csrc/accelerate/fusion.h"
#include "csrc/accelerate/step.h"
#include "csrc/core/binding.h"
#include "csrc/mlx_compat/graph.h"
#include "csrc/paged/arguments.h"

namespace mlx_fused {
namespace {

using Optional = std::optional<mx::array>;

// Python's handle on a Step. A graph can outlive the interpreter, so it never owns the handle.
struct StepHandle {
  std::shared_ptr<const Step> step;
};

// `bytes` are those of int32 values.
mx::array upload(const nb::bytes& bytes) {
  const mx::Stream stream = mx::to_stream({});
  const std::span numbers(
      static_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t));
  return backend_for(stream.device).upload(numbers, stream);
}

StepHandle make_step(
    mx::array slots,
    mx::array table,
    mx::array lengths,
    mx::array shifts,
    Optional cu_seqlens,
    Optional padding,
    int columns,
    std::optional<int> window,
    std::optional<int> first_slot) {
  const int stride = lengths.shape(0) > slots.shape(0) ? 2 : 1;
  const auto prompts = [&](const mx::array& x) {
    mx::Shape strides(x.ndim(), 1);
    strides[0] = stride;
    return stride == 1 ? x : mx::slice(x, mx::Shape(x.ndim(), 0), x.shape(), strides);
  };
  auto step = std::make_shared<Step>(
      blocks::Columns(prompts(table), prompts(lengths), prompts(shifts), columns), slots,
      Step::Sequences{table, lengths, cu_seqlens, window ? Optional(shifts) : Optional()}, padding);
  step->window = window;
  step->first_slot = first_slot;
  return {std::move(step)};
}

// Writes a step's tokens, with the layer's norms and rotations if it is being watched.
// Returns the K and the V pool.
Tuple<nb::any, nb::any> write_pools(
    const StepHandle& handle,
    Any k_pool,
    Any v_pool,
    const mx::array& keys,
    const mx::array& values) {
  const PoolArguments read("accelerate");
  const Pool k = read.pool("k_pool", k_pool);
  const Pool v = read.pool("v_pool", v_pool);
  const mx::array& slots = handle.step->slots;
  Watch* watch = Watch::current && Watch::current->fuses ? Watch::current : nullptr;
  if (std::optional<Fusion> fusion = watch ? Fusion::find(*watch, keys, values) : std::nullopt) {
    const bool swapped = fusion->is_swapped();
    Arrays outputs = fusion->write(swapped ? v : k, swapped ? k : v, {.slots = &slots});
    if (!outputs.empty()) {
      Results out(std::move(outputs));
      const nb::object first = out.pool((swapped ? v : k).is_quantized());
      const nb::object second = out.pool((swapped ? k : v).is_quantized());
      return out.tuple({swapped ? second : first, swapped ? first : second});
    }
  }
  Results out(rope::write_slots({keys, values, k, v, false}, slots, mx::to_stream({})));
  return out.tuple({out.pool(k.is_quantized()), out.pool(v.is_quantized())});
}

mx::array gather_step(const StepHandle& handle, Any pool, int size) {
  return blocks::gather(
      PoolArguments("accelerate").pool("pool", pool), size, handle.step, mx::to_stream({}));
}

// If `x` is mx.depends of a gather, what it depends on. A pool stands in for each gather there.
std::optional<Arrays> dependencies_of_gather(const mx::array& x) {
  if (!is_pending(x) || !is_depends(x) || !blocks::Gathered::match(*buffer_source(x))) {
    return std::nullopt;
  }
  Arrays arrays;
  for (const mx::array& one : dependencies_of(x)) {
    const std::optional<blocks::Gathered> gathered = blocks::Gathered::match(one);
    arrays.push_back(gathered ? *gathered->pool.rows : one);
  }
  return arrays;
}

// Each of `layers` is a pair of pools. The arrays of one write are evaluated together.
bool has_pending_writes(nb::handle layers) {
  const PoolArguments read("accelerate");
  for (nb::handle pools : layers) {
    if (is_pending(*read.pool("k_pool", pools[0]).rows)) {
      return true;
    }
  }
  return false;
}

// Whether a write has been queued, by an evaluation that has not yet ended.
bool has_running_writes(nb::handle layers) {
  const PoolArguments read("accelerate");
  for (nb::handle pools : layers) {
    const mx::array& rows = *read.pool("k_pool", pools[0]).rows;
    if (!is_pending(rows) && !rows.is_available()) {
      return true;
    }
  }
  return false;
}

// The pool that a pending growth would copy, or else `pool` itself.
mx::array before_growth(const mx::array& pool) {
  return is_pending(pool) && is_named(pool, "Concatenate") ? pool.inputs()[0] : pool;
}

bool is_same_array(const mx::array& a, const mx::array& b) { return a.id() == b.id(); }

}  // namespace

void define_paged_cache(nb::module_& module) {
  nb::class_<StepHandle>(module, "Step").def("write", write_pools).def("gather", gather_step);
  module.def(
      "make_step", make_step, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
      nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("upload", upload);
  module.def("dependencies_of_gather", dependencies_of_gather);
  module.def("has_pending_writes", has_pending_writes);
  module.def("has_running_writes", has_running_writes);
  module.def("before_growth", before_growth);
  module.def("is_same_array", is_same_array);
  module.def("is_unused", is_unused);
}

}  // namespace mlx_fused
