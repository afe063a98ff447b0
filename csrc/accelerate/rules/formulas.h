// Patterns that several rules share. Each gives the argument of its function, or a term that
// matches nothing.
#pragma once

#include <forward_list>

#include "csrc/mlx_compat/term.h"
#include "mlx/ops.h"

namespace mlx_fused {

inline Term sigmoid_of(const Term& x) { return x.is("Sigmoid") ? x[0] : Term(); }

inline Term silu_of(const Term& x) {
  Term found;
  x.is_either_way("Multiply", [&](const Term& a, const Term& b) {
    return sigmoid_of(b) == a && (found = a, true);
  });
  return found;
}

inline Term softplus_of(const Term& x) {
  Term found;
  x.is_with("LogAddExp", 0, [&](const Term& argument) { return found = argument, true; });
  return found;
}

// Holds the arrays that a rule gives to an op, where it has to reshape them.
class Reshaper {
 public:
  explicit Reshaper(mx::Stream stream) : stream_(stream) {}

  const mx::array* operator()(const mx::array* x, const mx::Shape& shape) {
    return !x || x->shape() == shape ? x : &made_.emplace_front(mx::reshape(*x, shape, stream_));
  }

 private:
  mx::Stream stream_;
  std::forward_list<mx::array> made_;
};

}  // namespace mlx_fused
