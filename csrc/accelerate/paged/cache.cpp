// What a paged cache does in every layer of every step, and what it asks of the graph.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "csrc/accelerate/binding.h"
#include "csrc/accelerate/paged/cache.h"
#include "csrc/core/binding.h"
#include "csrc/mlx_compat/graph.h"
#include "csrc/ops/rope/ops.h"
#include "csrc/paged/arguments.h"

namespace mlx_fused {
namespace {

using Optional = std::optional<mx::array>;

// Python's handle on the index arrays of a step. A graph can outlive the interpreter, so it never
// owns the handle.
struct Indices {
  mx::array slots;
  std::shared_ptr<const PagedKeys> keys;
  Optional recent_slots;
};

// `bytes` are those of int32 values.
mx::array upload(const nb::bytes& bytes) {
  const mx::Stream stream = mx::to_stream({});
  const std::span numbers(
      static_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t));
  return backend_for(stream.device).upload(numbers, stream);
}

// `recent` is empty, or has the slots, the table, the lengths, the starts and the ends for such
// pools.
Indices make_indices(
    mx::array slots,
    mx::array table,
    mx::array lengths,
    mx::array shifts,
    Optional cu_seqlens,
    Optional padding,
    int columns,
    std::optional<int> window,
    std::optional<int> first_slot,
    const Arrays& recent) {
  const int stride = lengths.shape(0) > slots.shape(0) ? 2 : 1;
  const auto prompts = [&](const mx::array& x) {
    mx::Shape strides(x.ndim(), 1);
    strides[0] = stride;
    return stride == 1 ? x : mx::slice(x, mx::Shape(x.ndim(), 0), x.shape(), strides);
  };
  PagedKeys::Sequences sequences = {
      table, lengths, cu_seqlens, window ? Optional(shifts) : Optional()};
  std::optional<RecentIndices> recent_columns;
  if (!recent.empty()) {
    sequences.ends = recent.at(4);
    sequences.recent = {recent[1], recent[2], recent[3]};
    recent_columns = {prompts(recent[1]), prompts(recent[2]), prompts(recent[3])};
  }
  auto keys = std::make_shared<PagedKeys>(
      blocks::Columns(
          prompts(table), prompts(lengths), prompts(shifts), columns, std::move(recent_columns)),
      std::move(sequences));
  keys->tokens = slots.shape(1);
  keys->padding = padding;
  keys->window = window;
  keys->first_slot = first_slot;
  return {std::move(slots), std::move(keys), recent.empty() ? Optional() : recent[0]};
}

// A layer's K and V pools, and after them any recent ones.
std::array<blocks::Source, 2> read_layer(Any pools, int key_size, int value_size) {
  const PoolArguments read("accelerate");
  std::array<blocks::Source, 2> sides = {
      {{read.pool("k_pool", pools[0])}, {read.pool("v_pool", pools[1])}}};
  for (int side = 0; nb::len(pools) > 2 && side < 2; ++side) {
    const mx::array& recent = read.array("a recent pool", pools[2 + side]);
    sides[side].recent = &recent;
    sides[side].has_hadamard =
        side == has_hadamard_in_values(recent.shape(2), key_size, value_size);
  }
  return sides;
}

Tuple<mx::array, mx::array> gather(
    const Indices& indices, Any pools, int key_size, int value_size) {
  const auto [k, v] = read_layer(pools, key_size, value_size);
  const mx::Stream stream = mx::to_stream({});
  return nb::make_tuple(
      blocks::gather(k, key_size, indices.keys, stream),
      blocks::gather(v, value_size, indices.keys, stream));
}

// Returns the layer's next pools, and a lazy gather of K and of V. With `is_alone`, no rule learns
// of the write.
Tuple<nb::any, nb::any> append(
    const Indices& indices,
    Any pools,
    const mx::array& keys,
    const mx::array& values,
    bool is_alone) {
  const auto [k, v] = read_layer(pools, keys.shape(3), values.shape(3));
  const rope::Recent recent = {
      k.recent, v.recent, pointer_to(indices.recent_slots), v.has_hadamard};
  if (!recent.k != !recent.slots) {
    refuse("accelerate", "Recent pools and their indices go together");
  }
  Arrays after = rope::write_slots(
      {keys, values, k.pool, v.pool, false, recent}, indices.slots, mx::to_stream({}));
  if (Step* step = Step::current(); step && !is_alone) {
    auto next = after.begin();
    const auto write = [&](const mx::array& rows, const Pool& pool) {
      Arrays before =
          pool.scales ? Arrays{*pool.rows, *pool.scales, *pool.biases} : Arrays{*pool.rows};
      const auto first = std::exchange(next, next + before.size());
      return Write{rows, std::move(before), Arrays(first, next), 0, indices.slots};
    };
    PagedWrite note = {write(keys, k.pool), write(values, v.pool)};
    if (recent.slots) {
      note.keys.recent = {*k.recent, next[0], *recent.slots, k.has_hadamard};
      note.values.recent = {*v.recent, next[1], *recent.slots, v.has_hadamard};
    }
    step->add_note(std::move(note));
  }
  Results out(std::move(after));
  const nb::tuple written = recent.slots
      ? out.tuple({out.pool(true), out.pool(true), out.array(), out.array()})
      : out.tuple({out.pool(k.pool.is_quantized()), out.pool(v.pool.is_quantized())});
  return nb::make_tuple(written, gather(indices, written, keys.shape(3), values.shape(3)));
}

// The tables come first.
Arrays arrays_of(const Indices& indices) {
  const PagedKeys::Sequences& own = indices.keys->sequences;
  Arrays arrays = {own.table};
  if (const auto& recent = own.recent) {
    arrays.insert(
        arrays.end(),
        {recent->table, *indices.recent_slots, recent->lengths, recent->starts, *own.ends});
  }
  arrays.insert(arrays.end(), {indices.slots, own.lengths, indices.keys->shifts});
  if (own.cu_seqlens) {
    arrays.push_back(*own.cu_seqlens);
  }
  return arrays;
}

// If `x` is mx.depends of a gather, what it depends on. A pool stands in for each gather there.
std::optional<Arrays> dependencies_of_gather(const mx::array& x) {
  if (!is_pending(x) || !is_depends(x) || !blocks::Gathered::match(*buffer_source(x))) {
    return std::nullopt;
  }
  Arrays arrays;
  for (const mx::array& one : dependencies_of(x)) {
    const std::optional<blocks::Gathered> gathered = blocks::Gathered::match(one);
    arrays.push_back(gathered ? *gathered->pool.rows : one);
  }
  return arrays;
}

// Each of `layers` is a pair of pools. The arrays of one write are evaluated together.
int count_pending_writes(nb::handle layers) {
  const PoolArguments read("accelerate");
  int count = 0;
  for (nb::handle pools : layers) {
    count += is_pending(*read.pool("k_pool", pools[0]).rows);
  }
  return count;
}

// Whether a write has been queued, by an evaluation that has not yet ended.
bool has_running_writes(nb::handle layers) {
  const PoolArguments read("accelerate");
  for (nb::handle pools : layers) {
    const mx::array& rows = *read.pool("k_pool", pools[0]).rows;
    if (!is_pending(rows) && !rows.is_available()) {
      return true;
    }
  }
  return false;
}

// The number of elements in the array that `x` is a pending slice of, or else in `x` itself.
size_t size_before_slicing(const mx::array& x) {
  if (is_pending(x) && (is_named(x, "ExpandDims") || is_named(x, "Reshape"))) {
    return size_before_slicing(x.inputs()[0]);
  }
  return is_pending(x) && is_named(x, "Slice") ? x.inputs()[0].size() : x.size();
}

bool is_same_array(const mx::array& a, const mx::array& b) { return a.id() == b.id(); }

}  // namespace

void define_paged_cache(nb::module_& module) {
  nb::class_<Indices>(module, "Indices")
      .def("append", append)
      .def("gather", gather)
      .def("arrays", arrays_of);
  module.def(
      "make_indices", make_indices, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
      nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("has_hadamard_in_values", has_hadamard_in_values);
  module.def("upload", upload);
  module.def("dependencies_of_gather", dependencies_of_gather);
  module.def("count_pending_writes", count_pending_writes);
  module.def("has_running_writes", has_running_writes);
  module.def("size_before_slicing", size_before_slicing);
  module.def("is_same_array", is_same_array);
  module.def("is_pending", is_pending);
  module.def("is_unused", is_unused);
}

}  // namespace mlx_fused
