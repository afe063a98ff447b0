// A primitive that refuses grad, jvp and vmap in plain words.
#pragma once

#include "csrc/core/batching.h"
#include "csrc/core/errors.h"

namespace mlx_fused {

template <typename Base>
class ForwardOnly : public Base {
 public:
  // `why` follows the words "This op".
  ForwardOnly(mx::Stream stream, const char* op, const char* why)
      : Base(stream), op_(op), why_(why) {}

  Arrays jvp(const Arrays&, const Arrays&, const std::vector<int>&) final {
    throw refusal("grad or jvp");
  }

  Arrays vjp(const Arrays&, const Arrays&, const std::vector<int>&, const Arrays&) final {
    throw refusal("grad or jvp");
  }

  Mapped vmap(const Arrays&, const std::vector<int>&) final { throw refusal("vmap"); }

 private:
  std::invalid_argument refusal(const char* transform) const {
    return std::invalid_argument(
        message(op_, "This op ", why_, ", so it does not support ", transform));
  }

  const char* op_;
  const char* why_;
};

}  // namespace mlx_fused
