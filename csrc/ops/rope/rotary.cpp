#include "csrc/ops/rope/rotary.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <mutex>

namespace mlx_fused::rope {
namespace {

// The fraction of `turns`, in units of 2^-64.
uint64_t to_fixed_point(double turns) {
  const double magnitude = std::abs(turns);
  const uint64_t fixed = uint64_t(std::ldexp(magnitude - std::floor(magnitude), 64));
  return turns < 0 ? 0 - fixed : fixed;
}

// scale / (2 pi freq), with each step's rounding error carried along: at 2^31 radians, the three
// roundings of plain float64 would use up most of the error that is promised.
uint64_t turns_per_position(double scale, double freq) {
  constexpr double kPerRadian = 0x1.45f306dc9c883p-3;        // 1 / (2 pi),
  constexpr double kPerRadianRest = -0x1.6b01ec5417056p-57;  // and what that misses.
  const double radians = scale / freq;
  if (std::isinf(freq) || !std::isfinite(radians)) {
    return 0;
  }
  const double radians_rest = std::fma(-radians, freq, scale) / freq;
  const double turns = radians * kPerRadian;
  const double turns_rest =
      std::fma(radians, kPerRadian, -turns) + radians * kPerRadianRest + radians_rest * kPerRadian;
  return to_fixed_point(turns) + to_fixed_point(turns_rest);
}

}  // namespace

Rotary rotary_from_freqs(
    const std::vector<double>& freqs,
    const std::vector<uint8_t>& axes,
    int start,
    bool traditional,
    double scale,
    double mscale) {
  RotarySettings settings = {2 * int(freqs.size()), start, traditional};
  settings.args.cos_factor = settings.args.sin_factor = float(mscale);
  const size_t padded = freqs.size() + kPairPadding;
  std::vector<uint64_t> words(padded + (axes.empty() ? 0 : (padded + 7) / 8));
  for (size_t i = 0; i < freqs.size(); ++i) {
    words[i] = turns_per_position(scale, freqs[i]);
  }
  if (!axes.empty()) {
    settings.source = kTurnsAxes;
    settings.axes = *std::max_element(axes.begin(), axes.end()) + 1;
    std::memcpy(&words[padded], axes.data(), axes.size());
  }
  return {settings, mx::array(words.begin(), {int(words.size())}, mx::uint64)};
}

Rotary rotary_from_base(int dims, double base, bool traditional, double scale) {
  struct Entry {
    double base;
    double scale;
    Rotary rotary;
  };
  constexpr size_t kKept = 32;  // A model has two or three, and the search is linear.
  static std::mutex mutex;
  // Never destroyed: MLX's allocator may go first.
  static auto& recent = *new std::deque<Entry>;

  const std::lock_guard lock(mutex);
  for (const Entry& entry : recent) {
    const RotarySettings& settings = entry.rotary.settings;
    if (entry.base == base && entry.scale == scale && settings.dims == dims &&
        settings.traditional == traditional) {
      return entry.rotary;
    }
  }
  std::vector<double> freqs(dims / 2);
  for (size_t i = 0; i < freqs.size(); ++i) {
    freqs[i] = std::pow(base, 2.0 * double(i) / dims);
  }
  if (recent.size() == kKept) {
    recent.pop_back();
  }
  recent.push_front({base, scale, rotary_from_freqs(freqs, {}, 0, traditional, scale, 1.0)});
  return recent.front().rotary;
}

Rotary rotary_from_lazy_freqs(const mx::array& freqs, bool traditional, double scale) {
  RotarySettings settings = {2 * int(freqs.size()), 0, traditional, kFreqs};
  // Four times a mantissa, over 2 pi, lies between 0.3 and 0.7, and so fills the 64 bits.
  int exponent = 0;
  settings.args.scale_turns = turns_per_position(4 * std::frexp(std::abs(scale), &exponent), 1.0);
  settings.args.scale_exponent = exponent - 2;
  settings.args.sin_factor = scale < 0 ? -1.0f : 1.0f;
  return {settings, freqs};
}

Rotary rotary_from_table(const mx::array& table, bool traditional) {
  RotarySettings settings = {2 * table.shape(1), 0, traditional, kTable};
  settings.args.max_position = uint32_t(table.shape(0));
  return {settings, table};
}

}  // namespace mlx_fused::rope
