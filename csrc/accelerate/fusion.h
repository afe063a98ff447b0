// Puts one op in the place of a layer's norms, its rotations and the write to its cache.
#pragma once

#include "csrc/accelerate/pattern.h"
#include "csrc/accelerate/watch.h"

namespace mlx_fused {

class Fusion {
 public:
  // Nothing, unless the watched call has rotated these keys, and its queries in the same way.
  // The watch then has the reason.
  static std::optional<Fusion> find(Watch& watch, const mx::array& keys, const mx::array& values);

  // MLA caches its rotated part as the values. The cache's values then take the place of K.
  bool is_swapped() const { return swapped_; }

  mx::Stream stream() const { return key_.stream; }

  // Returns the arrays of the pools, and points the layer's queries at the op's. Returns none,
  // with the reason in the watch, if the op refuses.
  Arrays write(const Pool& k_pool, const Pool& v_pool, rope::Destination destination);

 private:
  Fusion(
      Watch& watch, Rotated key, Rotated query, nb::object handle, const mx::array& v, bool swapped)
      : watch_(watch),
        key_(std::move(key)),
        query_(std::move(query)),
        query_handle_(std::move(handle)),
        v_(v),
        swapped_(swapped) {}

  Watch& watch_;
  Rotated key_;
  Rotated query_;
  nb::object query_handle_;
  const mx::array& v_;
  bool swapped_;
};

}  // namespace mlx_fused
