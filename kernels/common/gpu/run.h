// A run is a few consecutive elements of a row, which a lane holds as they are stored.
#pragma once

#include "kernels/common/gpu/chunk.h"

namespace mlx_fused {

template <typename T, uint32_t kLength>
struct Run {
  enum : uint32_t { kPerWord = T::kWidth / 4, kWords = kLength / kPerWord };
  uint32_t words[kWords];
};

template <typename T, uint32_t kLength>
MF_FUNC float element(Run<T, kLength> run, uint32_t i) {
  const uint32_t per_word = T::kWidth / 4;
  return widen(T(), run.words[i / per_word], i % per_word);
}

template <typename T, uint32_t kLength>
MF_FUNC Run<T, kLength> run_of(const MF_THREAD float* values) {
  typedef Run<T, kLength> R;
  R run;
  MF_UNROLL
  for (uint32_t i = 0; i < R::kWords; ++i) {
    run.words[i] = narrow(T(), values[i * R::kPerWord], values[(i + 1) * R::kPerWord - 1]);
  }
  return run;
}

// Element `i` of each of eight runs.
template <typename T, uint32_t kLength>
MF_FUNC Run<T, 8> across(const MF_THREAD Run<T, kLength>* runs, uint32_t i) {
  typedef Run<T, 8> R;
  R run;
  MF_UNROLL
  for (uint32_t w = 0; w < R::kWords; ++w) {
    const uint32_t first = runs[w * R::kPerWord].words[i / R::kPerWord];
    const uint32_t second = runs[(w + 1) * R::kPerWord - 1].words[i / R::kPerWord];
    run.words[w] = R::kPerWord == 1 ? first
        : i % 2                     ? first >> 16 | (second & 0xffff0000u)
                                    : (first & 0xffffu) | second << 16;
  }
  return run;
}

// `from` points to uint4, in any address space, and is aligned for it.
template <typename T, uint32_t kLength, typename Pointer>
MF_FUNC Run<T, kLength> read_chunks(Pointer from) {
  typedef Run<T, kLength> R;
  R run;
  Chunk chunk = {};
  MF_UNROLL
  for (uint32_t w = 0; w < R::kWords; ++w) {
    if (w % 4 == 0) {
      chunk = as_chunk(from[w / 4]);
    }
    run.words[w] = chunk.words[w % 4];
  }
  return run;
}

template <typename T, uint32_t kLength, typename Pointer>
MF_FUNC void write_chunks(Pointer to, Run<T, kLength> run) {
  MF_UNROLL
  for (uint32_t w = 0; w + 4 <= Run<T, kLength>::kWords; w += 4) {
    const uint4 four = {run.words[w], run.words[w + 1], run.words[w + 2], run.words[w + 3]};
    to[w / 4] = four;
  }
}

// A run that is contiguous, and aligned to its own size or to a chunk.
template <typename T, uint32_t kLength>
MF_FUNC Run<T, kLength> read_whole(const MF_DEVICE typename T::Bits* from) {
  typedef Run<T, kLength> R;
  if (R::kWords >= 4) {
    return read_chunks<T, kLength>((const MF_DEVICE uint4*)from);
  }
  R run;
  if (R::kWords == 2) {
    const uint2 two = *(const MF_DEVICE uint2*)from;
    run.words[0] = two.x;
    run.words[R::kWords - 1] = two.y;
  } else {
    run.words[0] = *(const MF_DEVICE uint32_t*)from;
  }
  return run;
}

// The same for a run of a row that other lanes read too, and that the kernel does not write. On
// CUDA, the first load that misses the cache then brings in the 256 bytes around it.
template <typename T, uint32_t kLength>
MF_FUNC Run<T, kLength> stream_whole(const MF_DEVICE typename T::Bits* from) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  Run<T, kLength> run;
  uint32_t* w = run.words;
  if constexpr (Run<T, kLength>::kWords == 1) {
    asm("ld.global.L2::256B.u32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  } else if constexpr (Run<T, kLength>::kWords == 2) {
    asm("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else {
    MF_UNROLL
    for (uint32_t i = 0; i < Run<T, kLength>::kWords; i += 4) {
      asm("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
          : "=r"(w[i]), "=r"(w[i + 1]), "=r"(w[i + 2]), "=r"(w[i + 3])
          : "l"(reinterpret_cast<const uint32_t*>(from) + i));
    }
  }
  return run;
#else
  return read_whole<T, kLength>(from);
#endif
}

// Reads the first `count` elements, and zeroes the rest.
template <typename T, uint32_t kLength>
MF_FUNC Run<T, kLength> read_elements(
    const MF_DEVICE typename T::Bits* from, int64_t stride, uint32_t count) {
  typedef Run<T, kLength> R;
  R run = {};
  MF_UNROLL
  for (uint32_t i = 0; i < kLength; ++i, from += stride) {
    if (i < count) {
      run.words[i / R::kPerWord] |= uint32_t(*from) << 16 * (i % R::kPerWord);
    }
  }
  return run;
}

// Writes the first `count` elements to a contiguous row. `whole` is as for read_whole, and then
// `count` is zero or covers the run.
template <typename T, uint32_t kLength>
MF_FUNC void write_run(
    MF_DEVICE typename T::Bits* to, uint32_t count, bool whole, Run<T, kLength> run) {
  typedef Run<T, kLength> R;
  if (!whole) {
    MF_UNROLL
    for (uint32_t i = 0; i < kLength; ++i) {
      if (i < count) {
        to[i] = (typename T::Bits)(run.words[i / R::kPerWord] >> 16 * (i % R::kPerWord));
      }
    }
  } else if (count > 0 && R::kWords >= 4) {
    write_chunks((MF_DEVICE uint4*)to, run);
  } else if (count > 0 && R::kWords == 2) {
    const uint2 two = {run.words[0], run.words[R::kWords - 1]};
    *(MF_DEVICE uint2*)to = two;
  } else if (count > 0) {
    *(MF_DEVICE uint32_t*)to = run.words[0];
  }
}

}  // namespace mlx_fused
