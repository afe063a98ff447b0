// The Python bindings of the RoPE family.
#include "csrc/core/binding.h"

#include <nanobind/stl/vector.h>

#include "csrc/ops/rope/ops.h"
#include "csrc/paged/arguments.h"
#include "csrc/paged/recent.h"

namespace mlx_fused::rope {
namespace {

Offset read_offset(const Arguments& read, Any value) {
  if (const mx::array* x = PyLong_CheckExact(value.ptr()) ? nullptr : as_array(value)) {
    return {0, x};
  }
  return {read.integer("offset", value, "an int or an mx.array"), nullptr};
}

Tuple<mx::array, mx::array, nb::any, nb::any> bind_rope_pool_fused(
    Any q,
    Any k,
    Any v,
    Any positions,
    Any slots,
    Any k_pool,
    Any v_pool,
    Any head_dim,
    Any num_qo_heads,
    Any num_kv_heads,
    Any rope_base,
    const Rotary* rotary,
    Any q_norm,
    Any k_norm,
    Any norm_eps,
    Any layout,
    Any stream) {
  const PoolArguments read("rope_pool_fused");
  const mx::array& queries = read.array("q", q);
  const Update update = {
      read.array("k", k), read.array("v", v), read.pool("k_pool", k_pool),
      read.pool("v_pool", v_pool), read.heads_first(layout)};
  Results out(rope_pool_fused(
      queries, update, read.array("positions", positions), read.array("slots", slots),
      {read.optional_integer("head_dim", head_dim),
       read.optional_integer("num_qo_heads", num_qo_heads),
       read.optional_integer("num_kv_heads", num_kv_heads)},
      read.optional_real("rope_base", rope_base), rotary,
      {read.optional_array("q_norm", q_norm), read.optional_array("k_norm", k_norm),
       read.real("norm_eps", norm_eps)},
      read.stream(stream)));
  return out.tuple(
      {out.array(), out.array(), out.pool(update.k_pool.is_quantized()),
       out.pool(update.v_pool.is_quantized())});
}

mx::array bind_apply_rotary(const Rotary& rotary, Any x, Any positions, Any stream) {
  const Arguments read("Rotary");
  return apply_rotary(
      rotary, read.array("x", x), read.array("positions", positions), read.stream(stream));
}

// mx.fast.rope takes whatever converts to a number, and evaluates an array to do so. Anything else
// is left for Arguments to refuse.
template <typename Number>
nb::object as_mlx_number(Any value) {
  Number number = {};
  const bool plain = PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr());
  return !plain && nb::try_cast(value, number) ? nb::cast(number) : nb::borrow(value);
}

// It also takes another library's array as the offset.
nb::object as_mlx_offset(Any value) {
  const bool foreign = !PyLong_CheckExact(value.ptr()) && !as_array(value) &&
      (nb::hasattr(value, "__dlpack__") || nb::hasattr(value, "__mlx_array__") ||
       (PyObject_CheckBuffer(value.ptr()) && !PyNumber_Check(value.ptr())));
  return foreign ? nb::type<mx::array>()(value) : nb::borrow(value);
}

mx::array bind_rope(
    Any a, Any dims, Any traditional, Any base, Any scale, Any offset, Any freqs, Any stream) {
  const Arguments read("rope");
  const nb::object first = as_mlx_offset(offset);
  return rope(
      read.array("a", a), read.integer("dims", as_mlx_number<int64_t>(dims)),
      read.flag("traditional", traditional),
      read.optional_real("base", as_mlx_number<double>(base)),
      read.real("scale", as_mlx_number<double>(scale)), read_offset(read, first),
      read.optional_array("freqs", freqs), read.stream(stream));
}

Batch read_batch(const Arguments& read, Any seqlens, Any cu_seqlens, Any block_table) {
  return {
      read.array("seqlens", seqlens), read.array("cu_seqlens", cu_seqlens),
      read.optional_array("block_table", block_table)};
}

Tuple<nb::any, nb::any> bind_append_kv(
    Any k,
    Any v,
    Any k_cache,
    Any v_cache,
    Any seqlens,
    Any cu_seqlens,
    const Rotary* rotary,
    Any block_table,
    Any layout,
    Any stream) {
  const PoolArguments read("append_kv");
  const Update update = {
      read.array("k", k), read.array("v", v), read.pool("k_cache", k_cache),
      read.pool("v_cache", v_cache), read.heads_first(layout)};
  const Batch batch = read_batch(read, seqlens, cu_seqlens, block_table);
  Results out(append_kv(update, batch, rotary, read.stream(stream)));
  return out.tuple(
      {out.pool(update.k_pool.is_quantized()), out.pool(update.v_pool.is_quantized())});
}

Tuple<mx::array, mx::array> bind_locate_tokens(
    Any seqlens, Any cu_seqlens, Any num_tokens, Any block_size, Any block_table, Any stream) {
  const Arguments read("locate_tokens");
  Results out(locate_tokens(
      read_batch(read, seqlens, cu_seqlens, block_table), read.integer("num_tokens", num_tokens),
      read.integer("block_size", block_size), read.stream(stream)));
  return out.tuple({out.array(), out.array()});
}

// `recent` is None, or the two pools and their slots. The results then end with those pools.
Update read_slot_update(Any k, Any v, Any keys, Any values, Any slots, Any recent) {
  const PoolArguments read("accelerate");
  Update update = {
      read.array("k", k), read.array("v", v), read.pool("keys", keys), read.pool("values", values),
      slots.is_none()};
  if (!recent.is_none()) {
    update.recent = {
        &read.array("recent", recent[0]), &read.array("recent", recent[1]),
        &read.array("recent", recent[2]),
        has_hadamard_in_values(update.k.shape(1), update.k.shape(-1), update.v.shape(-1))};
  }
  return update;
}

nb::typed<nb::list, nb::any> with_pools(nb::list results, Results& out, const Update& update) {
  results.append(out.pool(update.k_pool.is_quantized()));
  results.append(out.pool(update.v_pool.is_quantized()));
  for (int side = 0; update.recent.slots && side < 2; ++side) {
    results.append(out.array());
  }
  return results;
}

nb::typed<nb::list, nb::any> bind_rope_cache(
    Any q,
    Any k,
    Any v,
    Any keys,
    Any values,
    Any offset,
    int index,
    Any slots,
    const Rotary& rotary,
    Any q_norm,
    Any k_norm,
    double norm_eps,
    Any q_bias,
    Any k_bias,
    Any v_bias,
    Any recent) {
  const PoolArguments read("accelerate");
  const Destination destination = {index, read.optional_array("slots", slots)};
  const Update update = read_slot_update(k, v, keys, values, slots, recent);
  Results out(rope_cache(
      read.array("q", q), update, read_offset(read, offset), destination, rotary,
      {read.optional_array("q_norm", q_norm), read.optional_array("k_norm", k_norm), norm_eps},
      {read.optional_array("q_bias", q_bias), read.optional_array("k_bias", k_bias),
       read.optional_array("v_bias", v_bias)},
      read.stream(nb::none())));
  nb::list results;
  results.append(out.array());
  return with_pools(results, out, update);
}

nb::typed<nb::list, nb::any> bind_write_slots(
    Any k, Any v, Any keys, Any values, Any slots, Any recent) {
  const Arguments read("accelerate");
  const Update update = read_slot_update(k, v, keys, values, slots, recent);
  Results out(write_slots(update, read.array("slots", slots), read.stream(nb::none())));
  return with_pools({}, out, update);
}

}  // namespace

void define_family(nb::module_& module) {
  nb::class_<Rotary>(module, "Rotary");
  module.def("rotary_from_freqs", rotary_from_freqs);
  module.def("rotary_from_table", rotary_from_table);

  define_op(module, "rope_pool_fused", bind_rope_pool_fused);
  define_op(module, "apply_rotary", bind_apply_rotary);
  define_op(module, "rope", bind_rope);
  define_op(module, "append_kv", bind_append_kv);
  define_op(module, "locate_tokens", bind_locate_tokens);
  define_op(module, "rope_cache", bind_rope_cache);
  define_op(module, "write_slots", bind_write_slots);
}

}  // namespace mlx_fused::rope
