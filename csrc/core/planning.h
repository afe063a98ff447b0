// What every plan is made of: element types, divisors, merged axes and alignment.
#pragma once

#include <array>
#include <bit>

#include "csrc/backend/backend.h"
#include "kernels/common/args.h"
#include "kernels/common/floats.h"
#include "kernels/common/indices.h"

namespace mlx_fused {

constexpr uint32_t ceil_div(uint32_t n, uint32_t d) { return (n + d - 1) / d; }

// The whole SIMD groups of a threadgroup that covers `items` in as few passes as it can, all of
// about one length.
constexpr uint32_t threads_for(uint32_t items) {
  return ceil_div(ceil_div(items, ceil_div(items, kMaxThreads)), kSimdWidth) * kSimdWidth;
}

inline ElementType element_type_of(const mx::array& x) {
  return x.dtype() == mx::float32 ? ElementType::float32
      : x.dtype() == mx::float16  ? ElementType::float16
                                  : ElementType::bfloat16;
}

// Elements in a chunk.
inline uint32_t width_of(const mx::array& x) { return uint32_t(kChunkBytes / x.itemsize()); }

// Nothing is ever divided by an empty axis, so zero stands for one.
inline Divisor divisor(uint32_t value) {
  value = std::max(value, 1u);
  const uint32_t shift = uint32_t(std::bit_width(value - 1));
  const uint64_t excess = (uint64_t(1) << shift) - value;
  return {value, excess == 0 ? 1 : uint32_t((excess << 32) / value + 1), shift};
}

inline Weights weights_of(const mx::array* weights) {
  if (!weights) {
    return {};
  }
  return {
      weights->strides().back(), weights->dtype() == mx::float32 ? kFloat32Weights : kNativeWeights,
      0};
}

inline FloatArray float_array(const mx::array* x) {
  if (!x) {
    return {};
  }
  const FloatType type = x->dtype() == mx::float32 ? kFloat32
      : x->dtype() == mx::float16                  ? kFloat16
                                                   : kBFloat16;
  return {x->ndim() ? x->strides().back() : 0, type, 0};
}

// `x` is a scalar, a vector or a table, or null.
inline IndexArray index_array(const mx::array* x) {
  if (!x) {
    return {};
  }
  const mx::Strides& strides = x->strides();
  return {
      strides.size() == 2 ? strides[0] : 0, strides.empty() ? 0 : strides.back(),
      x->dtype() == mx::int32        ? kInt32
          : x->dtype() == mx::uint32 ? kUint32
                                     : kInt64,
      0};
}

// Works out the widest access that suits everything it is shown.
class Alignment {
 public:
  explicit Alignment(const Backend& backend) : backend_(backend) {}

  // A distance in bytes at which a chunk may start or end.
  void add(uintptr_t bytes) { all_ |= bytes; }

  void add_feature_stride(int64_t stride) { add(stride != 1); }

  void add_rows(const mx::array* x) {
    if (!x || x->size() == 0) {
      return;
    }
    add(backend_.address(*x));
    add(x->shape().back() * x->itemsize());
    add_feature_stride(x->strides().back());
    for (size_t axis = 0; axis + 1 < x->ndim(); ++axis) {
      add(x->shape()[axis] > 1 ? uintptr_t(x->strides()[axis]) * x->itemsize() : 0);
    }
  }

  Access access() const {
    return all_ % kChunkBytes == 0 ? kWhole : all_ % (kChunkBytes / 2) == 0 ? kByHalf : kByElement;
  }

 private:
  const Backend& backend_;
  uintptr_t all_ = 0;
};

// Each operand's strides, or null for one that is absent.
using OperandStrides = std::array<const int64_t*, kMaxOperands>;

// One more than Axes holds, for a caller that takes the innermost axis away.
using AxisList = mx::SmallVector<Axis, kMaxAxes + 1>;

// The first `rank` axes of `shape`, innermost first, merged wherever every operand allows.
inline AxisList merge_axes(const mx::Shape& shape, size_t rank, const OperandStrides& operands) {
  constexpr uint64_t kLongestAxis = 1 << 30;
  AxisList axes;
  for (size_t i = rank; i-- > 0;) {
    if (shape[i] == 1) {
      continue;
    }
    Axis axis = {divisor(shape[i]), 0, {}};
    bool merges = !axes.empty() && uint64_t(shape[i]) * axes.back().size.value <= kLongestAxis;
    for (size_t operand = 0; operand < kMaxOperands; ++operand) {
      axis.strides[operand] = operands[operand] ? operands[operand][i] : 0;
      merges =
          merges && axis.strides[operand] == axes.back().strides[operand] * axes.back().size.value;
    }
    if (merges) {
      axes.back().size = divisor(axes.back().size.value * shape[i]);
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

inline Axes to_axes(const AxisList& list, size_t first = 0) {
  Axes axes = {};
  for (size_t i = first; i < list.size(); ++i) {
    axes.axis[axes.count++] = list[i];
  }
  axes.count = std::max(axes.count, 1u);
  return axes;
}

// An empty array has no buffer to bind.
inline Binding binding(const mx::array* x, bool written, bool is_pool = false) {
  return {x && x->size() > 0 ? x : nullptr, written, is_pool};
}

inline const int64_t* strides_of(const mx::array* x) { return x ? x->strides().data() : nullptr; }

template <typename Args>
std::span<const std::byte> bytes_of(const Args& args) {
  return std::as_bytes(std::span(&args, 1));
}

template <typename Constants>
std::span<const std::byte> constants_of(const Constants& constants) {
  static_assert(sizeof(Constants) <= kMaxConstants * sizeof(uint32_t));
  return bytes_of(constants);
}

}  // namespace mlx_fused
