// The part of MLX's pending graph that a call has built, and how a rule changes it.
#pragma once

#include <algorithm>
#include <climits>
#include <unordered_map>
#include <unordered_set>

#include "csrc/mlx_compat/buffers.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {

class Graph {
 public:
  // The pending nodes behind `roots`, as far as the arrays that the call was given. This does not
  // recurse, since a graph may be thousands of layers deep.
  Graph(const Arrays& roots, const auto& is_given) : numbers_(kUsualNodes) {
    std::vector<std::pair<const mx::array*, size_t>> path;  // With the next input of each.
    path.reserve(kUsualNodes);
    nodes_.reserve(kUsualNodes);
    const auto enter = [&](const mx::array& x) {
      // It keeps the number -1 if it was given.
      if (is_pending(x) && numbers_.try_emplace(x.id(), -1).second && !is_given(x)) {
        path.emplace_back(&x, 0);
      }
    };
    for (const mx::array& root : roots) {
      for (enter(root); !path.empty();) {
        auto& [x, next] = path.back();
        if (next < x->inputs().size()) {
          enter(x->inputs()[next++]);
          continue;
        }
        const int number = numbers_[x->id()] = int(nodes_.size());
        std::ranges::for_each(
            x->siblings(), [&](const mx::array& s) { numbers_[s.id()] = number; });
        nodes_.push_back(*x);
        path.pop_back();
      }
    }
  }

  ~Graph() { release_in_reverse(nodes_); }

  // Each follows its inputs. A node with several outputs is there once.
  const Arrays& nodes() const { return nodes_; }

  // Makes the arrays of `found` the outputs of the node that has `put`, in the same order, so that
  // whoever holds one gets the new result. Refuses if that node would then wait for itself.
  bool replace(const Arrays& found, Arrays put) {
    int earliest = kUnseen, latest = last_replaced_;
    for (const mx::array& x : found) {
      const int number = number_of(x);
      earliest = std::min(earliest, number);
      latest = std::max(latest, number == kUnseen ? 0 : number);
    }
    // A replacement gives a node the inputs of later ones, so up to there the order proves nothing.
    if (leads_to(put[0], found, earliest > last_replaced_ ? earliest : 0)) {
      return false;
    }
    last_replaced_ = latest;
    become_outputs(found, std::move(put));
    return true;
  }

 private:
  static constexpr int kUnseen = INT_MAX;
  static constexpr size_t kUsualNodes = 48;  // Of an attention layer.

  int number_of(const mx::array& x) const {
    const auto found = numbers_.find(x.id());
    return found == numbers_.end() ? kUnseen : found->second;
  }

  // No node with a number below `earliest` depends on `found`.
  bool leads_to(const mx::array& from, const Arrays& found, int earliest) const {
    std::vector<const mx::array*> open = {&from};
    std::unordered_set<uintptr_t> closed;
    while (!open.empty() && !std::ranges::count(found, open.back()->id(), &mx::array::id)) {
      const Arrays& inputs = open.back()->inputs();
      open.pop_back();
      for (const mx::array& x : inputs) {
        if (is_pending(x) && number_of(x) >= earliest && closed.insert(x.id()).second) {
          open.push_back(&x);
        }
      }
    }
    return !open.empty();
  }

  Arrays nodes_;
  std::unordered_map<uintptr_t, int> numbers_;  // Each array's place in nodes_, or -1 if given.
  int last_replaced_ = -1;
};

}  // namespace mlx_fused
