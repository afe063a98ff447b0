// Reads a pending array as a formula, whichever way MLX has laid that out in nodes.
#pragma once

#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {

// One op of a formula. A term looks past what does not change values, up to rounding: reshapes,
// copies, and casts to float32 or to the formula's own dtype. It looks into the nodes that
// mx.compile has fused, and past broadcasts, of which it keeps count.
//
// Elements are numbered in row-major order, so that reshapes do not matter. Element i of the whole
// is then element i / repeats % size of the term. A pattern has to check those two numbers, with
// `spans`, `array` or `native`, wherever it leaves the elementwise ops.
//
// A term points into the graph, which must not change while it is in use.
class Term {
 public:
  // Matches nothing.
  Term() = default;

  // Only nodes on `stream` are read.
  Term(const mx::array& x, mx::Stream stream, mx::Dtype dtype);

  // Whether it is the op of that name.
  bool is(std::string_view name) const { return name == name_; }

  // An operand of an elementwise op, within the same whole.
  Term operator[](size_t index) const;

  // An input of any other op, as a whole of its own.
  Term input(size_t index) const { return {node_->inputs()[index], stream_, dtype_}; }

  // Only of an op that is not elementwise.
  const mx::array& node() const { return *node_; }

  template <typename Primitive>
  auto state() const {
    return static_cast<const Primitive&>(node_->primitive()).state();
  }

  // Whether it is one of the graph's arrays, with these two numbers.
  bool spans(size_t size, size_t repeats = 1) const { return array(size, repeats); }

  // That array, in any shape and dtype, or null.
  const mx::array* array(size_t size, size_t repeats = 1) const {
    return array_ && array_->size() == size && (size == 1 || array_repeats_ == repeats) ? array_
                                                                                        : nullptr;
  }

  // The same, in the formula's dtype.
  const mx::array* native(size_t size) const { return spans(size) ? native_ : nullptr; }

  std::optional<double> constant() const;

  // Whether nothing but its op uses this operand. The graph that lists the nodes holds them too.
  bool is_private() const { return is_private_; }

  bool operator==(const Term& other) const;

  // Whether it is the op of that name, and `test` holds for its two operands in either order.
  bool is_either_way(std::string_view name, const auto& test) const {
    if (!is(name)) {
      return false;
    }
    const Term first = (*this)[0], second = (*this)[1];
    return test(first, second) || test(second, first);
  }

  // If it is the commutative op of that name with a constant, sets `number` and gives the other
  // operand. Otherwise gives itself.
  Term without(std::string_view name, float& number) const;

  // Whether it is that op of this number and of something for which `test` holds.
  bool is_with(std::string_view name, float number, const auto& test) const {
    return is_either_way(
        name, [&](const Term& a, const Term& b) { return a.constant() == number && test(b); });
  }

 private:
  void settle(const mx::array* x, bool is_root);
  bool broadcast(const mx::Shape& from, const mx::Shape& to);

  const mx::array* node_ = nullptr;
  const mx::array* fused_ = nullptr;  // The node of mx.compile's whose tape has `node_`, if any.
  const mx::array* array_ = nullptr;
  const mx::array* native_ = nullptr;
  std::string_view name_;
  size_t repeats_ = 1;
  size_t array_repeats_ = 1;
  mx::Stream stream_{0, mx::Device::cpu};
  mx::Dtype dtype_ = mx::float32;
  bool is_private_ = true;
};

// Where a Slice or one output of a Split begins, if it cuts only this axis and leaves no gaps.
std::optional<int> start_of_cut(const Term& cut, int axis);

// If `x` is `table[indices]` for `count` indices and rows of `width` elements: those two.
std::optional<std::pair<Term, Term>> match_rows_taken(const Term& x, size_t count, size_t width);

// Whether `x` is a reduction of that name, such as "Sum", over this axis alone.
bool is_reduced(const Term& x, std::string_view name, int axis);

}  // namespace mlx_fused
