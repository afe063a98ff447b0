// Moves 16 bytes of a row between memory and a thread.
//
// A thread owns the same elements however they are laid out: strides and alignment choose only
// between one wide access and several narrow ones. That keeps the order of every sum fixed.
#pragma once

#include "kernels/common/gpu/device.h"

namespace mlx_fused {

struct Chunk {
  uint32_t words[4];
};

template <typename T>
struct Values {
  float at[T::kWidth];
};

template <typename T>
MF_FUNC Values<T> unpack(Chunk chunk) {
  const uint32_t per_word = T::kWidth / 4;
  Values<T> values;
  MF_UNROLL
  for (uint32_t i = 0; i < T::kWidth; ++i) {
    values.at[i] = widen(T(), chunk.words[i / per_word], i % per_word);
  }
  return values;
}

template <typename T>
MF_FUNC Chunk pack(Values<T> values) {
  const uint32_t per_word = T::kWidth / 4;
  Chunk chunk;
  MF_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    chunk.words[i] = narrow(T(), values.at[i * per_word], values.at[(i + 1) * per_word - 1]);
  }
  return chunk;
}

MF_FUNC Chunk as_chunk(uint4 wide) {
  const Chunk chunk = {{wide.x, wide.y, wide.z, wide.w}};
  return chunk;
}

// Reads `count` elements and zeroes the rest. `count` is a whole number of accesses.
template <typename T>
MF_FUNC Chunk
load(const MF_DEVICE typename T::Bits* from, int64_t stride, uint32_t count, uint32_t access) {
  const uint32_t per_word = T::kWidth / 4;
  Chunk chunk = {{0, 0, 0, 0}};
  if (access == kByElement) {
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      if (i < count) {
        chunk.words[i / per_word] |= uint32_t(from[i * stride]) << 16 * (i % per_word);
      }
    }
  } else if (access == kByHalf) {
    MF_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      if (2 * i * per_word < count) {
        const uint2 two = ((const MF_DEVICE uint2*)from)[i];
        chunk.words[2 * i] = two.x;
        chunk.words[2 * i + 1] = two.y;
      }
    }
  } else if (count > 0) {
    chunk = as_chunk(*(const MF_DEVICE uint4*)from);
  }
  return chunk;
}

// `Half` and `Whole` are pointers to uint2 and uint4, in the address space of `to`.
template <typename T, typename Half, typename Whole, typename Pointer>
MF_FUNC void store_as(Pointer to, int64_t stride, uint32_t count, uint32_t access, Chunk chunk) {
  typedef typename T::Bits Bits;
  const uint32_t per_word = T::kWidth / 4;
  if (access == kByElement) {
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      if (i < count) {
        to[i * stride] = Bits(chunk.words[i / per_word] >> 16 * (i % per_word));
      }
    }
  } else if (access == kByHalf) {
    MF_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      if (2 * i * per_word < count) {
        const uint2 two = {chunk.words[2 * i], chunk.words[2 * i + 1]};
        ((Half)to)[i] = two;
      }
    }
  } else if (count > 0) {
    const uint4 four = {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]};
    *(Whole)to = four;
  }
}

template <typename T>
MF_FUNC void store(
    MF_DEVICE typename T::Bits* to, int64_t stride, uint32_t count, uint32_t access, Chunk chunk) {
  store_as<T, MF_DEVICE uint2*, MF_DEVICE uint4*>(to, stride, count, access, chunk);
}

template <typename T>
MF_FUNC void stage(MF_SHARED typename T::Bits* to, uint32_t count, uint32_t access, Chunk chunk) {
  store_as<T, MF_SHARED uint2*, MF_SHARED uint4*>(to, 1, count, access, chunk);
}

template <typename T>
MF_FUNC typename T::Bits rounded(float x) {
  return (typename T::Bits)(narrow(T(), x, x));
}

// Spells out a stride that the access implies, so that a specialised kernel need not multiply by
// it.
MF_FUNC int64_t feature_stride(int64_t stride, uint32_t access) {
  return access == kByElement ? stride : 1;
}

// The weight `at` elements from the start.
template <typename T>
MF_FUNC float load_weight(
    const MF_DEVICE typename T::Bits* data, const MF_CONSTANT Weights& weights, int64_t at) {
  return weights.type == kFloat32Weights ? ((const MF_DEVICE float*)data)[at]
                                         : widen(T(), data[at], 0);
}

// The weights of `count` features from `first` on.
template <typename T>
MF_FUNC Values<T> load_weights(
    const MF_DEVICE typename T::Bits* data,
    const MF_CONSTANT Weights& weights,
    uint32_t first,
    uint32_t count,
    uint32_t access) {
  const int64_t stride = feature_stride(weights.stride, access);
  if (weights.type != kFloat32Weights) {
    return unpack<T>(load<T>(data + first * stride, stride, count, access));
  }
  Values<T> values;
  MF_UNROLL
  for (uint32_t i = 0; i < T::kWidth; i += 4) {
    const MF_DEVICE uint32_t* from = (const MF_DEVICE uint32_t*)data + (first + i) * stride;
    const Chunk chunk = load<Float32>(from, stride, count - smaller(i, count), access);
    MF_UNROLL
    for (uint32_t j = 0; j < 4; ++j) {
      values.at[i + j] = Scalar::as_float(chunk.words[j]);
    }
  }
  return values;
}

template <typename T>
MF_FUNC float add_squares(float sum, Values<T> x) {
  MF_UNROLL
  for (uint32_t i = 0; i < T::kWidth; ++i) {
    sum = Scalar::fma(x.at[i], x.at[i], sum);
  }
  return sum;
}

template <typename T>
MF_FUNC Values<T> normalize(Values<T> x, float factor, Values<T> weights) {
  MF_UNROLL
  for (uint32_t i = 0; i < T::kWidth; ++i) {
    x.at[i] = x.at[i] * factor * weights.at[i];
  }
  return x;
}

}  // namespace mlx_fused
