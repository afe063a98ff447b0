// Reads an expert's activation out of what its down projection is given.
#pragma once

#include "csrc/accelerate/rules/formulas.h"
#include "csrc/ops/experts/op.h"

namespace mlx_fused {

// It takes each constant from the graph, as the model has rounded it.
struct ActivationMatch {
  experts::Activation f = experts::kSilu;
  Term gate, up;
  bool is_gated = false;

  bool read(const Term& hidden) {
    if (read_function(hidden)) {
      up = gate;
      return true;
    }
    return is_gated = hidden.is_either_way("Multiply", [&](const Term& a, const Term& b) {
      if (!read_function(a)) {
        return false;
      }
      float low = -INFINITY;
      up = b.without("Add", f.offset).without("Minimum", f.up_limit).without("Maximum", low);
      if (low == -f.up_limit && f.up_limit > 0) {
        return true;
      }
      f.up_limit = INFINITY;
      return false;
    });
  }

  bool operator==(const ActivationMatch& other) const {
    return is_gated == other.is_gated && !std::memcmp(&f, &other.f, sizeof f);
  }

 private:
  bool read_function(Term x) {
    f = experts::kSilu;
    if (x.is("Square")) {
      f.is_relu2 = true;
      return x[0].is_with("Maximum", 0, [&](const Term& input) { return read_input(input); });
    }
    // For the sake of its gradient, MLX's GELU adds a multiple of u - u.
    x.is_either_way("Add", [&](const Term& value, const Term& zero) {
      const auto cancels = [](const Term& a, const Term&) {
        return a.is("Subtract") && a[0] == a[1];
      };
      return zero.is_either_way("Multiply", cancels) && (x = value, true);
    });
    return x.is_either_way("Multiply", [&](const Term& a, const Term& b) {
      f = experts::kSilu;
      if (b.is("Sigmoid")) {
        return b[0].without("Multiply", f.slope) == a && read_input(a);
      }
      return a.is_with("Multiply", 0.5f, [&](const Term& input) {
        return b.is_with("Add", 1, [&](const Term& tanh) { return read_gelu(tanh, input); });
      });
    });
  }

  // tanh(c * (t + d * t^3)), where 1 + tanh(a) is twice the sigmoid of 2a. `t` is the input, which
  // may be clipped where the tanh has long been flat.
  bool read_gelu(const Term& tanh, const Term& input) {
    float c = 1, d = 1, low = -INFINITY, high = INFINITY;
    const auto is_polynomial = [&](const Term& t, const Term& rest) {
      const Term cube = rest.without("Multiply", d);
      return cube.is("Power") && cube[0] == t && cube[1].constant() == 3 &&
          (t == input || t.without("Minimum", high).without("Maximum", low) == input);
    };
    if (!tanh.is("Tanh") || !tanh[0].without("Multiply", c).is_either_way("Add", is_polynomial)) {
      return false;
    }
    f.slope = 2 * c;
    f.cubic = 2 * c * d;
    constexpr float kFlat = 10;
    const bool is_flat = c > 0 && d > 0 && c * high * (1 + d * high * high) > kFlat;
    return low == -high && is_flat && read_input(input);
  }

  bool read_input(const Term& input) {
    gate = input.without("Minimum", f.gate_limit);
    return true;
  }
};

}  // namespace mlx_fused
