// A rotation in the form that the kernels read, prepared once in float64.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/rope_args.h"
#include "mlx/array.h"

namespace mlx_fused {

namespace mx = mlx::core;

inline bool operator==(const RotationArgs& a, const RotationArgs& b) {
  return std::memcmp(&a, &b, sizeof a) == 0;
}

struct Rotation {
  int dims = 0;
  int start = 0;
  bool traditional = false;
  AngleSource source = kTurns;
  int axes = 0;  // Rows of `positions` that it reads; zero if positions are a vector.
  RotationArgs args = {0, 0, 0, 0, 1.0f, 1.0f};

  bool operator==(const Rotation&) const = default;
};

struct Rotary {
  Rotation rotation;
  mx::array angles;
};

// `freqs` are divisors, neither zero nor NaN. `axes` is empty, or has a row for each pair.
Rotary rotary_from_freqs(
    const std::vector<double>& freqs,
    const std::vector<uint8_t>& axes,
    int start,
    bool traditional,
    double scale,
    double mscale);

// Recent results are kept, so that a call in every layer does not repeat the work.
Rotary rotary_from_base(int dims, double base, bool traditional, double scale);

// `freqs` is a float32 vector that need not be evaluated.
Rotary rotary_from_lazy_freqs(const mx::array& freqs, bool traditional, double scale);

// `table` is float32 [max_position, pairs, 2], in a contiguous buffer of its own.
Rotary rotary_from_table(const mx::array& table, bool traditional);

}  // namespace mlx_fused
