#include "csrc/ops/attention/call.h"

#include "csrc/core/checks.h"
#include "csrc/paged/checks.h"

namespace mlx_fused::attention {
namespace {

constexpr int kMaxHeadSize = 576;
constexpr int kMaxHeads = 1024;
constexpr int kMaxSequences = 1 << 15;  // They are one side of a grid, which CUDA keeps below 2^16.
constexpr int kLog2MaxElements = 33;

void check_options(const Call& call) {
  // Beyond these, a scale or a cap would leave float32's range on its way to the kernel.
  constexpr double kSmallest = 1e-15;
  constexpr double kLargest = 1e15;
  if (call.scale && !(std::abs(*call.scale) <= kLargest)) {
    refuse(kOp, "scale must be finite, and at most 1e15 in size, but got ", *call.scale);
  }
  if (call.softcap && !(*call.softcap >= kSmallest && *call.softcap <= kLargest)) {
    refuse(kOp, "softcap must be None, or positive from 1e-15 to 1e15, but got ", *call.softcap);
  }
  if (call.window && *call.window < 1) {
    refuse(kOp, "window_size must be None or at least 1, but got ", *call.window);
  }
  if (call.window && !call.causal) {
    refuse(kOp, "window_size needs causal=True, but got causal=False");
  }
  if (call.v_bits && *call.v_bits != 4 && *call.v_bits != 8) {
    refuse(kOp, "v_bits must be None, 4 or 8, but got ", *call.v_bits);
  }
  if (const int64_t size = call.v_group_size.value_or(64);
      size != 32 && size != 64 && size != 128) {
    refuse(kOp, "v_group_size must be None, 32, 64 or 128, but got ", size);
  }
}

void check_head_size(const char* name, int64_t size) {
  if (size < 1 || size > kMaxHeadSize) {
    refuse(kOp, name, " must have a head size from 1 to ", kMaxHeadSize, ", but got ", size);
  }
}

// The shapes of a triple may fit two formats: 8 bits, or 4 bits in groups twice as large. So this
// prefers the head size of K, then the format of K, then the largest size that is at most K's.
int likeliest_value_size(const Pool& k, int k_size, int64_t words, int64_t groups) {
  const int with_8_bits = int(4 * words);
  const int with_4_bits = int(8 * words);
  if (with_8_bits != 32 * groups && with_8_bits != 64 * groups) {
    return with_4_bits == 32 * groups ? with_4_bits : with_8_bits;
  }
  if (with_8_bits == k_size || with_4_bits == k_size) {
    return k_size;
  }
  if (k.is_quantized() && words * k.scales->shape(-1) == groups * k.rows->shape(-1)) {
    return int(words * k_size / k.rows->shape(-1));
  }
  return with_4_bits <= k_size ? with_4_bits : with_8_bits;
}

int64_t value_size(const Call& call, const Pool& k, const Pool& v, int k_size) {
  const auto last_axis = [](const mx::array& x) { return x.ndim() > 0 ? x.shape(-1) : 0; };
  const int64_t words = last_axis(*v.rows);
  if (!v.is_quantized()) {
    if (call.v_bits || call.v_group_size) {
      refuse(
          kOp, call.v_bits ? "v_bits" : "v_group_size",
          " must be None unless v_pool is quantized, but got ",
          call.v_bits ? *call.v_bits : *call.v_group_size);
    }
    return words;
  }
  const int64_t groups = last_axis(*v.scales);
  if (!call.v_group_size) {
    return call.v_bits
        ? 32 * words / *call.v_bits
        : likeliest_value_size(k, k_size, std::min<int64_t>(words, kMaxHeadSize), groups);
  }
  const int64_t size = groups * *call.v_group_size;
  if (call.v_bits && size * *call.v_bits != 32 * words) {
    refuse(
        kOp, "v_bits and v_group_size must fit the shapes of v_pool, ", v.rows->shape(), " and ",
        v.scales->shape(), ", but got ", *call.v_bits, " and ", *call.v_group_size);
  }
  return size;
}

// Returns the head size of V.
int check_pools(const Call& call, const Operands& arrays) {
  const mx::array& q = *arrays[kQ];
  const Pool k = pool_in(arrays, kKPool);
  const Pool v = pool_in(arrays, kVPool);
  const PoolRules rules = {kOp, call.heads_first, true, *k.rows, q.dtype(), "q"};
  const int heads =
      k.rows->ndim() < 3 ? 0 : k.rows->shape(PoolAxes(*k.rows, call.heads_first).head);
  check_pool(
      rules, k, {"k_pool", "k_pool's scales", "k_pool's biases"},
      {heads, q.shape(2), "with the head size of q"});
  if (heads == 0 || q.shape(1) % heads != 0) {
    refuse(
        kOp, "q must have a multiple of the ", heads, " heads that k_pool has with layout ",
        call.heads_first ? "HND" : "NHD", ", but got shape ", q.shape());
  }
  const mx::array* qv = arrays[kQv];
  const int64_t size = value_size(call, k, v, qv ? qv->shape(2) : q.shape(2));
  check_head_size("v_pool", size);
  check_pool(
      rules, v, {"v_pool", "v_pool's scales", "v_pool's biases"},
      {heads, int(size), "with the slots and heads of k_pool"});
  return int(size);
}

void check_batch(const Operands& arrays) {
  const mx::array& lengths = *arrays[kKvLens];
  check_ragged(kOp, "kv_lens", lengths, arrays[kCuSeqlens], arrays[kBlockTable]);
  if (lengths.shape(0) > kMaxSequences) {
    refuse(kOp, "kv_lens must have at most 2^15 sequences, but got ", lengths.shape(0));
  }
  if (!arrays[kCuSeqlens] && lengths.shape(0) != arrays[kQ]->shape(0)) {
    refuse(
        kOp, "Without cu_seqlens, q must have one token for each of the ", lengths.shape(0),
        " sequences of kv_lens, but got shape ", arrays[kQ]->shape());
  }
  for (const auto& [buffer, name] : {std::pair(kKvStarts, "kv_starts"), {kKvEnds, "kv_ends"}}) {
    if (const mx::array* keys = arrays[buffer]) {
      check_index_dtype(kOp, name, *keys);
      check_shape(kOp, name, *keys, lengths.shape(), "as kv_lens has");
    }
  }
  if (!arrays[kBlockTable] && arrays[kKPool]->ndim() == 3) {
    refuse(kOp, "block_table must list each sequence's slots in a 3-D pool, but got None");
  }
}

}  // namespace

mx::Shape check_call(const Call& call, const Operands& arrays) {
  check_options(call);
  const mx::array& q = *arrays[kQ];
  check_floating(kOp, "q", q);
  check_rank(kOp, "q", q, 3, "[tokens, heads, head size]");
  check_head_size("q", q.shape(2));
  if (q.shape(1) > kMaxHeads) {
    refuse(kOp, "q must have at most ", kMaxHeads, " heads, but got shape ", q.shape());
  }
  check_size(kOp, "q", q.shape(), kLog2MaxElements);
  const mx::array* qv = arrays[kQv];
  if (qv) {
    check_rank(kOp, "qv", *qv, 3, "[tokens, heads, head size of v_pool]");
    check_head_size("qv", qv->shape(2));
    check_dtype(kOp, "qv", *qv, "q", q.dtype());
  }
  const int size = check_pools(call, arrays);
  if (qv) {
    check_shape(kOp, "qv", *qv, {q.shape(0), q.shape(1), size}, "as the output has");
  }
  if (const mx::array* prior = arrays[kPrior]) {
    const bool has_4_bits = arrays[kKScales] && 8 * arrays[kKPool]->shape(-1) == q.shape(2);
    if (!has_4_bits || !arrays[kVScales] || !call.causal || prior->shape(-1) != size) {
      refuse(kOp, "Recent pools need a causal call on 4-bit pools with their head sizes");
    }
  }
  check_batch(arrays);
  if (const mx::array* sinks = arrays[kSinks]) {
    check_weights_dtype(kOp, "sinks", *sinks, "q", q.dtype());
    check_shape(kOp, "sinks", *sinks, {q.shape(1)}, "a value for each head of q");
  }
  return {q.shape(0), q.shape(1), size};
}

}  // namespace mlx_fused::attention
