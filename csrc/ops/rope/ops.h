// The ops of the RoPE family. Each describes its call and leaves the rest to RopePrimitive.
// python/mlx_fused documents them. A null pointer is an argument that was not given.
#pragma once

#include <optional>

#include "csrc/core/primitive.h"
#include "csrc/ops/rope/rotary.h"
#include "csrc/paged/pool.h"

namespace mlx_fused::rope {

// The pools that get K and V unquantized as well, and the [B, L] slots there. See paged/recent.h.
struct Recent {
  const mx::array* k = nullptr;
  const mx::array* v = nullptr;
  const mx::array* slots = nullptr;
  bool has_hadamard_in_values = false;
};

// K and V, and where they go. The recent pools come last among the results.
struct Update {
  const mx::array& k;
  const mx::array& v;
  Pool k_pool;
  Pool v_pool;
  bool heads_first;
  Recent recent = {};
};

struct Norms {
  const mx::array* q;
  const mx::array* k;
  double eps;
};

// A first position: one for all, or an array.
struct Offset {
  int64_t value = 0;
  const mx::array* array = nullptr;
};

struct Batch {
  const mx::array& seqlens;
  const mx::array& cu_seqlens;
  const mx::array* block_table;
};

// Sizes that the caller states, to be checked against the shapes.
struct StatedSizes {
  std::optional<int64_t> head_dim;
  std::optional<int64_t> num_qo_heads;
  std::optional<int64_t> num_kv_heads;
};

// Returns q_rot, k_rot and the arrays of the pools.
Arrays rope_pool_fused(
    const mx::array& q,
    const Update& update,
    const mx::array& positions,
    const mx::array& slots,
    const StatedSizes& sizes,
    std::optional<double> rope_base,
    const Rotary* rotary,
    const Norms& norms,
    mx::Stream stream);

mx::array apply_rotary(
    const Rotary& rotary, const mx::array& x, const mx::array& positions, mx::Stream stream);

mx::array rope(
    const mx::array& a,
    int64_t dims,
    bool traditional,
    std::optional<double> base,
    double scale,
    Offset offset,
    const mx::array* freqs,
    mx::Stream stream);

// Returns the arrays of the pools.
Arrays append_kv(const Update& update, const Batch& batch, const Rotary* rotary, mx::Stream stream);

// Returns positions and slots.
Arrays locate_tokens(const Batch& batch, int64_t tokens, int64_t block_size, mx::Stream stream);

// Where [B, H, L, D] inputs go: to the [B, L] slots of paged pools, or else to rows `index` to
// `index + L` of [B, H, S, D] caches.
struct Destination {
  int index = 0;
  const mx::array* slots = nullptr;
};

// Those of the projections of Q, K and V, which are added first.
using Biases = std::array<const mx::array*, 3>;

// For accelerate. Returns q_rot and the arrays of the caches. Pools are written in place. A dense
// cache is a value, as under a stock assignment: it is copied if anything else can still read it.
Arrays rope_cache(
    const mx::array& q,
    const Update& update,
    Offset offset,
    Destination destination,
    const Rotary& rotary,
    const Norms& norms,
    const Biases& biases,
    mx::Stream stream);

// The write of rope_cache alone. Returns the arrays of the pools.
Arrays write_slots(const Update& update, const mx::array& slots, mx::Stream stream);

}  // namespace mlx_fused::rope
