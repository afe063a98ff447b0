// What remote_backend.cpp sends to remote_runner.cpp for each launch: a Request, the kernel's
// arguments, and each allocation's size and bytes. The runner sends the allocations back.
#pragma once

#include <cstdio>

#include "kernels/common/entry.h"

namespace mlx_fused {

constexpr size_t kRemoteBuffers = 32;

struct Request {
  char kernel[32];
  ElementType type;
  uint32_t constants[16];
  uint32_t units;
  uint32_t args_size;
  uint32_t allocations;
  struct {
    int64_t allocation;  // -1 if the buffer is not bound.
    int64_t offset;
  } buffers[kRemoteBuffers];
};

inline bool send(FILE* pipe, const void* bytes, size_t size) {
  return std::fwrite(bytes, 1, size, pipe) == size && std::fflush(pipe) == 0;
}

inline bool receive(FILE* pipe, void* bytes, size_t size) {
  return std::fread(bytes, 1, size, pipe) == size;
}

}  // namespace mlx_fused
