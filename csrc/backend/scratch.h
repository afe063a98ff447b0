// Memory that passes numbers from one launch of a primitive to the next.
#pragma once

#include "csrc/backend/backend.h"
#include "csrc/mlx_compat/buffers.h"

namespace mlx_fused {

// It may hold anything at first. MLX queues many layers ahead, so those that ask for the same get
// one array, and take turns with it. That is why every launch has to bind it as written, even one
// that only reads it.
inline mx::array scratch(
    Backend& backend, const mx::Shape& shape, mx::Dtype dtype, mx::Stream stream) {
  struct Queued {
    const Backend* backend;
    mx::Stream stream;
    std::weak_ptr<mx::array> array;  // It lasts while some launch that uses it has not finished.
  };
  thread_local std::vector<Queued> queued;
  std::erase_if(queued, [](const Queued& one) { return one.array.expired(); });
  std::shared_ptr<mx::array> x;
  for (const Queued& one : queued) {
    const auto own = one.backend == &backend && one.stream == stream ? one.array.lock() : nullptr;
    x = own && own->shape() == shape && own->dtype() == dtype ? own : x;
  }
  if (!x) {
    x = std::make_shared<mx::array>(shape, dtype, nullptr, Arrays());
    backend.allocate(*x, stream);
    queued.push_back({&backend, stream, x});
  }
  backend.hold(keeper_of(x), stream);
  return *x;
}

}  // namespace mlx_fused
