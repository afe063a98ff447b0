// The part of MLX's pending graph that a call has built, and how a rule changes it.
#pragma once

#include <algorithm>
#include <climits>
#include <unordered_map>
#include <utility>

#include "csrc/accelerate/id_map.h"
#include "csrc/mlx_compat/buffers.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {

class Graph {
 public:
  // The pending nodes behind `roots`, as far as the arrays that the call was given. This does not
  // recurse, since a graph may be thousands of layers deep.
  Graph(const Arrays& roots, const auto& is_given) {
    std::vector<std::pair<const mx::array*, size_t>> path;  // With the next input of each.
    path.reserve(kUsualNodes);
    nodes_.reserve(kUsualNodes);
    const auto enter = [&](const mx::array& x) {
      // It keeps the number -1 if it was given.
      if (is_pending(x) && numbers_.add(x.id(), -1) && !is_given(x)) {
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
        numbers_.set(x->id(), int(nodes_.size()));
        for (const mx::array& sibling : x->siblings()) {
          numbers_.set(sibling.id(), int(nodes_.size()));
        }
        nodes_.push_back(*x);
        path.pop_back();
      }
    }
  }

  ~Graph() {
    for (; !nodes_.empty(); nodes_.pop_back()) {
      release_if_dropped(nodes_.back());
    }
  }

  // Each follows its inputs. A node with several outputs is there once.
  const Arrays& nodes() const { return nodes_; }

  bool has(const mx::array& x) const { return number_of(x) >= 0 && number_of(x) != kUnseen; }

  // Visits each node before its inputs, so that the largest match is found first. It skips what a
  // replacement has left unused, and takes the inputs of such a node away.
  void visit_backwards(const auto& visit) {
    for (size_t i = nodes_.size(); i-- > 0;) {
      if (!release_if_dropped(nodes_[i])) {
        visit(std::as_const(nodes_[i]));
      }
    }
  }

  // Makes the arrays of `found` the outputs of the node that has `put`, in the same order, so that
  // whoever holds one gets the new result. Refuses if that node would then wait for itself,
  // if an array is there twice, or if one would leave a sibling behind.
  bool replace(const Arrays& found, Arrays put) {
    const auto is_found_once = [&](const mx::array& x) {
      return std::ranges::count(found, x.id(), &mx::array::id) == 1;
    };
    int earliest = kUnseen;
    for (const mx::array& x : found) {
      if (!is_found_once(x) || !std::ranges::all_of(x.siblings(), is_found_once)) {
        return false;
      }
      earliest = std::min(earliest, number_of(x));
    }
    while (earliest >= 0 && earliest < int(first_users_.size()) &&
           first_users_[earliest] < earliest) {
      earliest = first_users_[earliest];
    }
    const std::optional<int> latest = latest_input(put[0], found, earliest);
    if (!latest) {
      return false;
    }
    first_users_.resize(nodes_.size(), kUnseen);
    for (int i = *latest; i > earliest; --i) {
      first_users_[i] = std::min(first_users_[i], std::max(earliest, 0));
    }
    become_outputs(found, std::move(put));
    return true;
  }

 private:
  static constexpr int kUnseen = INT_MAX;
  static constexpr size_t kUsualNodes = 48;  // Of an attention layer.

  int number_of(const mx::array& x) const {
    const int* found = numbers_.find(x.id());
    return found ? *found : kUnseen;
  }

  // The highest number behind `from`, or nothing if one of `found` is behind it. No node with a
  // number below `earliest` depends on those.
  std::optional<int> latest_input(const mx::array& from, const Arrays& found, int earliest) const {
    int latest = -1;
    std::vector<const mx::array*> open;
    open.reserve(kUsualNodes);
    open.push_back(&from);
    IdMap closed;
    while (!open.empty() && !std::ranges::count(found, open.back()->id(), &mx::array::id)) {
      const Arrays& inputs = open.back()->inputs();
      open.pop_back();
      for (const mx::array& x : inputs) {
        const int number = is_pending(x) ? number_of(x) : INT_MIN;
        if (number >= earliest && closed.add(x.id(), number)) {
          open.push_back(&x);
          latest = std::max(latest, number == kUnseen ? -1 : number);
        }
      }
    }
    return open.empty() ? std::optional(latest) : std::nullopt;
  }

  Arrays nodes_;
  IdMap numbers_;  // Each array's place in nodes_, or -1 if given.
  // A replacement can give a node inputs that come after it. For each node, this has the first such
  // node that may depend on it.
  std::vector<int> first_users_;
};

}  // namespace mlx_fused
