#include "csrc/paged/ordering.h"

#include <algorithm>
#include <utility>

#include "csrc/core/errors.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {
namespace {

// How many nodes behind one mx.depends are searched for a write. That reaches past a layer's
// attention. A write that is not found only makes the list of dependencies longer.
constexpr size_t kNodesSearched = 128;

const PoolWriter* writer_of(const mx::array& x) {
  return dynamic_cast<const PoolWriter*>(&x.primitive());
}

// The pool that `x` was written over, or null if it is no result of a write.
const mx::array* overwritten_pool(const mx::array& x) {
  const PoolWriter* writer = writer_of(x);
  return writer ? writer->pool_of(x.sibling_position(), x.inputs()) : nullptr;
}

// The nearest pending mx.depends behind a pool that no kernel has waited for, or null.
const mx::array* nearest_depends(const mx::array* x) {
  while (x && is_pending(*x)) {
    if (is_depends(*x)) {
      return x;
    }
    const PoolWriter* writer = writer_of(*x);
    x = writer && writer->is_idle(x->inputs()) ? overwritten_pool(*x) : buffer_source(*x);
  }
  return nullptr;
}

// A pending write, which waits for one mx.depends and so for all of those behind it.
struct EarlierWrite {
  mx::array pool;
  uintptr_t depends;
};

void find_writes(std::vector<EarlierWrite>& found, std::span<const mx::array> behind) {
  std::vector<const mx::array*> queue;
  const auto enqueue = [&](std::span<const mx::array> arrays) {
    for (const mx::array& x : arrays) {
      const auto is_x = [&](const mx::array* other) { return other->id() == x.id(); };
      if (queue.size() < kNodesSearched && is_pending(x) && std::ranges::none_of(queue, is_x)) {
        queue.push_back(&x);
      }
    }
  };
  enqueue(behind);
  for (size_t next = 0; next < queue.size(); ++next) {
    const mx::array& x = *queue[next];
    if (const PoolWriter* writer = writer_of(x); writer && !writer->is_idle(x.inputs())) {
      for (const mx::array& output : x.outputs()) {
        if (const mx::array* depends = nearest_depends(overwritten_pool(output))) {
          found.push_back({output, depends->id()});
        }
      }
    }
    enqueue(x.inputs());
  }
}

// In a lazy loop, each call's pool depends on the call before. That call has waited for the rest of
// the chain, so waiting for it is enough. To list the whole chain would take quadratic time.
void append_chain(Arrays& inputs, const mx::array* depends) {
  std::vector<EarlierWrite> writes;
  for (;;) {
    const std::span<const mx::array> dependencies = dependencies_of(*depends);
    inputs.insert(inputs.end(), dependencies.begin(), dependencies.end());
    if (!(depends = nearest_depends(buffer_source(*depends)))) {
      return;
    }
    find_writes(writes, dependencies);
    const auto write = std::ranges::find(writes, depends->id(), &EarlierWrite::depends);
    if (write != writes.end()) {
      return inputs.push_back(write->pool);
    }
  }
}

}  // namespace

void check_traced_pool(const char* op, const char* name, const mx::array& pool) {
  const mx::array* x = &pool;
  while (x && x->is_tracer() && x->has_primitive() && !overwritten_pool(*x)) {
    x = buffer_source(*x);
  }
  if (!x || !x->is_tracer()) {
    refuse(
        op,
        "This op writes its pools in place, so it supports neither grad nor vmap, and under "
        "mx.compile, which merges equal arrays, a pool must come from the function's arguments or "
        "inputs=, but ",
        name, " was captured or made inside the function");
  }
}

void append_dependencies(Arrays& inputs, std::span<const mx::array* const> pools) {
  uintptr_t last = 0;  // Views of one array have one chain.
  for (const mx::array* pool : pools) {
    const mx::array* depends = nearest_depends(pool);
    if (depends && std::exchange(last, depends->id()) != depends->id()) {
      append_chain(inputs, depends);
    }
  }
}

}  // namespace mlx_fused
