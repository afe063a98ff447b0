// A rotation in the form that the kernels read, prepared once in float64.
#pragma once

#include <cstring>
#include <vector>

#include "csrc/backend/launch.h"
#include "kernels/rope/args.h"

namespace mlx_fused::rope {

inline bool operator==(const AngleArgs& a, const AngleArgs& b) {
  return std::memcmp(&a, &b, sizeof a) == 0;
}

// All of a Rotary but its angles. Two calls with equal settings and one array of angles are the
// same.
struct RotarySettings {
  int dims = 0;
  int start = 0;
  bool traditional = false;
  AngleSource source = kTurns;
  int axes = 0;  // Rows of `positions` that it reads; zero if positions are a vector.
  AngleArgs args = {0, 0, 0, 0, 1.0f, 1.0f};

  bool operator==(const RotarySettings&) const = default;
};

struct Rotary {
  RotarySettings settings;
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

}  // namespace mlx_fused::rope
