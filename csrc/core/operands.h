// The base of a primitive that has many optional inputs, and plain numbers as its settings.
#pragma once

#include <array>
#include <cstring>

#include "csrc/core/forward_only.h"

namespace mlx_fused {

// Each of a call's arrays has a fixed place. One that the call lacks is null.
template <size_t kCount>
using Operands = std::array<const mx::array*, kCount>;

// `Settings` must have no padding, since its bytes are compared.
template <size_t kCount, typename Settings>
class WithOperands : public ForwardOnly<FusedPrimitive> {
 public:
  WithOperands(
      mx::Stream stream, const char* op, const Operands<kCount>& arrays, const Settings& settings)
      : ForwardOnly(stream, op, "is made for decoding"), settings_(settings) {
    static_assert(kCount <= 32);
    for (size_t i = 0; i < kCount; ++i) {
      present_ |= uint32_t(arrays[i] != nullptr) << i;
    }
  }

  bool is_equivalent(const mx::Primitive& other) const final {
    const auto& twin = static_cast<const WithOperands&>(other);
    return present_ == twin.present_ && !std::memcmp(&settings_, &twin.settings_, sizeof settings_);
  }

  static Arrays inputs_of(const Operands<kCount>& arrays) {
    Arrays inputs;
    inputs.reserve(kCount);
    for (const mx::array* x : arrays) {
      if (x) {
        inputs.push_back(*x);
      }
    }
    return inputs;
  }

 protected:
  Operands<kCount> operands_of(const Arrays& inputs) const {
    Operands<kCount> arrays = {};
    for (size_t i = 0, next = 0; i < kCount; ++i) {
      arrays[i] = present_ >> i & 1 ? &inputs[next++] : nullptr;
    }
    return arrays;
  }

  const Settings settings_;

 private:
  uint32_t present_ = 0;
};

}  // namespace mlx_fused
