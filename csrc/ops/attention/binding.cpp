// The Python binding of paged_attention.
#include "csrc/core/binding.h"

#include "csrc/ops/attention/primitive.h"
#include "csrc/paged/arguments.h"

namespace mlx_fused::attention {
namespace {

// `recent` is None, or the K and V pools, the table, the lengths, the starts and the ends of
// Recent.
nb::object bind_paged_attention(
    Any q,
    Any k_pool,
    Any v_pool,
    Any kv_lens,
    Any cu_seqlens,
    Any block_table,
    Any qv,
    Any scale,
    Any causal,
    Any window_size,
    Any softcap,
    Any sinks,
    Any kv_starts,
    Any layout,
    Any v_bits,
    Any v_group_size,
    Any return_lse,
    Any stream,
    Any recent) {
  const PoolArguments read(kOp);
  const mx::array& queries = read.array("q", q);
  const Pool k = read.pool("k_pool", k_pool);
  const Pool v = read.pool("v_pool", v_pool);
  const Operands arrays = {
      &read.array("kv_lens", kv_lens),
      read.optional_array("cu_seqlens", cu_seqlens),
      read.optional_array("kv_starts", kv_starts),
      nullptr,
      read.optional_array("block_table", block_table),
      &queries,
      read.optional_array("qv", qv),
      read.optional_array("sinks", sinks),
      nullptr,
      nullptr,
      k.rows,
      k.scales,
      k.biases,
      v.rows,
      v.scales,
      v.biases};
  const Call call = {
      .scale = read.optional_real("scale", scale),
      .window = read.optional_integer("window_size", window_size),
      .softcap = read.optional_real("softcap", softcap),
      .causal = read.flag("causal", causal),
      .heads_first = read.heads_first(layout),
      .returns_lse = read.flag("return_lse", return_lse),
      .v_bits = read.optional_integer("v_bits", v_bits),
      .v_group_size = read.optional_integer("v_group_size", v_group_size)};
  const mx::Stream s = read.stream(stream);
  const auto part = [&](int i) -> const mx::array& { return read.array("recent", recent[i]); };
  Results out(
      recent.is_none()
          ? paged_attention(call, arrays, s)
          : paged_attention(
                call, arrays, {part(0), part(1), {part(2), part(3), part(4)}, part(5)}, s));
  return call.returns_lse ? out.tuple({out.array(), out.array()}) : out.array();
}

}  // namespace

void define_family(nb::module_& module) { define_op(module, kOp, bind_paged_attention); }

}  // namespace mlx_fused::attention
