#include "csrc/mlx_compat/term.h"

#include <algorithm>

#include "csrc/mlx_compat/buffers.h"

namespace mlx_fused {
namespace {

// A Compiled primitive keeps its tape private. The arguments of an explicit instantiation are
// exempt from access checks, and the compiler still checks the members' names and types.
using Member = const Arrays mx::Compiled::*;

struct Tape {
  Member inputs;
  Member outputs;
};

Tape tape_members();

template <Member kInputs, Member kOutputs>
struct Opener {
  friend Tape tape_members() { return {kInputs, kOutputs}; }
};

template struct Opener<&mx::Compiled::inputs_, &mx::Compiled::outputs_>;

const Arrays& tape_of(const mx::array& fused, Member ends) {
  return static_cast<const mx::Compiled&>(fused.primitive()).*ends;
}

bool is_float(mx::Dtype dtype) {
  return dtype == mx::float32 || dtype == mx::float16 || dtype == mx::bfloat16;
}

bool keeps_values(const mx::array& x, std::string_view name, mx::Dtype own) {
  constexpr std::string_view kNames[] = {"Contiguous", "Copy",    "ExpandDims",   "Flatten",
                                         "Reshape",    "Squeeze", "StopGradient", "Unflatten"};
  if (name != "AsType") {
    return std::ranges::find(kNames, name) != std::end(kNames);
  }
  const mx::Dtype from = x.inputs()[0].dtype(), to = x.dtype();
  return (is_float(from) && (to == mx::float32 || to == own)) ||
      (from == mx::int32 && to == mx::uint32);
}

// All calls of a compiled function share one tape, and all outputs of one call this id.
uintptr_t call_of(const mx::array* fused) {
  return !fused ? 0 : fused->sibling_position() ? fused->siblings()[0].id() : fused->id();
}

}  // namespace

Term::Term(const mx::array& x, mx::Stream stream, mx::Dtype dtype)
    : stream_(stream), dtype_(dtype) {
  settle(&x, true);
}

// False unless the elements of `from` only repeat one by one, and then as a whole.
bool Term::broadcast(const mx::Shape& from, const mx::Shape& to) {
  size_t inner = 1, size = 1;
  bool has_ended = false;
  for (size_t back = 1; back <= to.size(); ++back) {
    const int own = back <= from.size() ? from[from.size() - back] : 1, all = to[to.size() - back];
    if (own == all) {
      if (has_ended && own != 1) {
        return false;
      }
      size *= own;
      continue;
    }
    native_ = nullptr;
    has_ended = size != 1;
    inner *= has_ended ? 1 : all;
  }
  repeats_ *= inner;
  return true;
}

// A tape's own shapes may be those of another call. It is elementwise, so only the shapes of the
// call's inputs and of its result matter.
void Term::settle(const mx::array* x, bool is_root) {
  array_ = native_ = nullptr;
  is_private_ = true;
  for (;; is_root = false) {
    if (fused_) {
      const Arrays& inputs = tape_of(*fused_, tape_members().inputs);
      const auto found = std::ranges::find(inputs, x->id(), &mx::array::id);
      if (found != inputs.end()) {
        x = &fused_->inputs()[found - inputs.begin()];
        if (!broadcast(x->shape(), std::exchange(fused_, nullptr)->shape())) {
          break;
        }
      }
    }
    node_ = x;
    name_ = {};
    if (!fused_) {
      array_ = x;
      array_repeats_ = repeats_;
      native_ = x->dtype() == dtype_ ? x : native_;
      is_private_ = is_private_ && (is_root || holders_of(*x) <= 2);
      if (!is_pending(*x) || x->primitive().stream() != stream_) {
        return;
      }
    }
    name_ = x->primitive().name();
    if (name_.starts_with("Compiled")) {
      fused_ = x;
      x = &tape_of(*x, tape_members().outputs)[x->sibling_position()];
    } else if (name_ == "Broadcast") {
      if (!fused_ && !broadcast(x->inputs()[0].shape(), x->shape())) {
        break;
      }
      x = &x->inputs()[0];
    } else if (keeps_values(*x, name_, dtype_)) {
      x = &x->inputs()[0];
    } else {
      return;
    }
  }
  *this = {};
}

Term Term::operator[](size_t index) const {
  Term operand = *this;
  operand.settle(&node_->inputs()[index], false);
  return operand;
}

std::optional<double> Term::constant() const {
  if (!node_ || fused_ || !is_constant(*node_)) {
    return std::nullopt;
  }
  const mx::Dtype dtype = node_->dtype();
  if (dtype == mx::int32 || dtype == mx::uint32) {
    return dtype == mx::int32 ? double(*node_->data<int32_t>()) : *node_->data<uint32_t>();
  }
  return is_float(dtype) ? std::optional<double>(float_of(*node_)) : std::nullopt;
}

bool Term::operator==(const Term& other) const {
  return node_ && other.node_ && node_->id() == other.node_->id() &&
      call_of(fused_) == call_of(other.fused_) &&
      (repeats_ == other.repeats_ || (!fused_ && node_->size() == 1));
}

Term Term::without(std::string_view name, float& number) const {
  Term rest = *this;
  is_either_way(name, [&](const Term& a, const Term& b) {
    const std::optional<double> found = b.constant();
    const bool is_number = found && !std::isnan(*found);
    if (is_number) {
      number = float(*found);
      rest = a;
    }
    return is_number;
  });
  return rest;
}

std::optional<int> start_of_cut(const Term& cut, int axis) {
  if (!cut.is("Slice") && !cut.is("Split")) {
    return std::nullopt;
  }
  const mx::array &x = cut.node(), &whole = x.inputs()[0];
  const int rank = int(x.ndim());
  axis += axis < 0 ? rank : 0;
  if (axis < 0 || axis >= rank) {
    return std::nullopt;
  }
  if (cut.is("Split")) {
    const auto [ends, split_axis] = cut.state<mx::Split>();
    const int part = x.sibling_position();
    return split_axis == axis ? std::optional(part ? ends[part - 1] : 0) : std::nullopt;
  }
  const auto [start, stop, strides] = cut.state<mx::Slice>();
  for (int i = 0; i < rank; ++i) {
    if ((strides[i] != 1 && x.shape(i) > 1) || (i != axis && x.shape(i) != whole.shape(i))) {
      return std::nullopt;
    }
  }
  return start[axis];
}

std::optional<std::pair<Term, Term>> match_rows_taken(const Term& x, size_t count, size_t width) {
  if (!x.is("Gather") || x.node().inputs().size() != 2 || x.node().size() != count * width) {
    return std::nullopt;
  }
  const mx::array& table = x.node().inputs()[0];
  auto [axes, sizes] = x.state<mx::Gather>();
  const bool takes_rows = axes[0] == 0 && std::exchange(sizes[0], table.shape(0)) == 1 &&
      sizes == table.shape() && table.size() == table.shape(0) * width;
  return takes_rows ? std::optional(std::pair(x.input(0), x.input(1))) : std::nullopt;
}

bool is_reduced(const Term& x, std::string_view name, int axis) {
  return x.is(name) && x.state<mx::Reduce>().second == std::vector{int(x.node().ndim()) + axis};
}

}  // namespace mlx_fused
