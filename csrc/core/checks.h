// Checks that several ops share.
#pragma once

#include <cmath>

#include "csrc/core/errors.h"

namespace mlx_fused {

inline void check_floating(const char* op, const char* name, const mx::array& x) {
  if (x.dtype() != mx::float32 && x.dtype() != mx::float16 && x.dtype() != mx::bfloat16) {
    refuse(op, name, " must be float32, float16 or bfloat16, but got ", x.dtype());
  }
}

inline void check_index_dtype(const char* op, const char* name, const mx::array& x) {
  if (x.dtype() != mx::int32 && x.dtype() != mx::uint32 && x.dtype() != mx::int64) {
    refuse(op, name, " must be int32, uint32 or int64, but got ", x.dtype());
  }
}

// `x` has the dtype of the array called `like`.
inline void check_dtype(
    const char* op, const char* name, const mx::array& x, const char* like, mx::Dtype dtype) {
  if (x.dtype() != dtype) {
    refuse(op, name, " must be ", dtype, ", as ", like, " is, but got ", x.dtype());
  }
}

inline void check_weights_dtype(
    const char* op, const char* name, const mx::array& x, const char* like, mx::Dtype dtype) {
  if (x.dtype() != dtype && x.dtype() != mx::float32) {
    refuse(
        op, name, " must be float32 or the dtype of ", like, " (", dtype, "), but got ", x.dtype());
  }
}

inline void check_rank(
    const char* op, const char* name, const mx::array& x, size_t rank, const char* axes) {
  if (x.ndim() != rank) {
    refuse(op, name, " must have shape ", axes, ", but got ", x.shape());
  }
}

inline void check_max_rank(const char* op, const char* name, const mx::array& x, size_t rank) {
  if (x.ndim() > rank) {
    refuse(op, name, " must have at most ", rank, " dimensions, but got shape ", x.shape());
  }
}

inline void check_shape(
    const char* op, const char* name, const mx::array& x, const mx::Shape& shape, const char* why) {
  if (x.shape() != shape) {
    refuse(op, name, " must have shape ", shape, ", ", why, ", but got ", x.shape());
  }
}

inline uint32_t checked_count(
    const char* op, const char* name, int64_t count, int64_t least, int64_t most) {
  if (count < least || count > most) {
    refuse(op, name, " must be from ", least, " to ", most, ", but got ", count);
  }
  return uint32_t(count);
}

inline float checked_finite(const char* op, const char* name, double number) {
  if (!std::isfinite(float(number))) {
    refuse(op, name, " must be finite, but got ", number);
  }
  return float(number);
}

inline float checked_eps(const char* op, const char* name, double eps) {
  if (!(eps >= 0) || std::isinf(float(eps))) {
    refuse(op, name, " must be finite and not negative, but got ", eps);
  }
  return float(eps);
}

// Keeps a kernel's thread count below 2^31. Offsets into memory are 64-bit.
inline void check_size(
    const char* op, const char* name, const mx::Shape& shape, int log2_elements) {
  constexpr int kLog2Rows = 28;
  double rows = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) {
    rows *= shape[i];
  }
  const double elements = rows * (shape.empty() ? 1 : shape.back());
  if (elements > double(uint64_t(1) << log2_elements) || rows > (1 << kLog2Rows)) {
    refuse(
        op, name, " must have at most 2^", log2_elements, " elements in at most 2^", kLog2Rows,
        " rows, but got shape ", shape);
  }
}

}  // namespace mlx_fused
