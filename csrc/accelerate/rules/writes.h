// Finds the writes to caches in what a model has built, whatever the classes of those caches.
#pragma once

#include "csrc/accelerate/paged/cache.h"

namespace mlx_fused {

// In the order of the graph, and then those to pools. The keys and the values of a layer are
// neighbours.
inline std::vector<Write> find_writes(Step& step, const Graph& graph) {
  std::vector<Write> writes;
  // The assignments of the three arrays of each mx.quantize, as they are found.
  std::unordered_map<uintptr_t, std::array<const mx::array*, 3>> triples;
  for (const mx::array& node : graph.nodes()) {
    const std::optional<int> index = first_updated_row(node);
    if (!index) {
      continue;
    }
    const mx::array& rows = node.inputs()[1];
    if (!is_affine_quantize(rows)) {
      writes.push_back({rows, {node.inputs()[0]}, {node}, *index});
      continue;
    }
    auto& triple = triples[rows.primitive_id()];
    triple[rows.sibling_position()] = &node;
    if (std::ranges::all_of(triple, [&](const mx::array* x) {
          return x && first_updated_row(*x) == index &&
              x->primitive().stream() == rows.primitive().stream();
        })) {
      const auto [a, b, c] = std::exchange(triple, {});
      const Arrays before = {a->inputs()[0], b->inputs()[0], c->inputs()[0]};
      writes.push_back({rows.inputs()[0], before, {*a, *b, *c}, *index});
    }
  }
  for (const PagedWrite* paged : step.notes<PagedWrite>()) {
    if (is_pending(paged->keys.after[0])) {
      writes.insert(writes.end(), {paged->keys, paged->values});
    }
  }
  return writes;
}

}  // namespace mlx_fused
