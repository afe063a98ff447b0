#include "csrc/accelerate/attend.h"

#include <nanobind/stl/optional.h>

#include "csrc/accelerate/step.h"
#include "csrc/ops/attention/primitive.h"
#include "csrc/paged/arguments.h"
#include "mlx/ops.h"

namespace mlx_fused {
namespace {

using namespace attention;

// On a GPU, stock attention is faster for more queries than decoding and verification have.
constexpr int kMostQueries = 16;

// Up to this many scores for each head, the launches of two gathers cost more than that gains.
constexpr int64_t kMostScores = 256 * 256;

const mx::array* pointer_to(const std::optional<mx::array>& x) { return x ? &*x : nullptr; }

uintptr_t id_of(const std::optional<mx::array>& x) { return x ? x->id() : 0; }

void set_pool(Operands& arrays, Buffer rows, const Pool& pool) {
  arrays[rows] = pool.rows;
  arrays[rows + 1] = pool.scales;
  arrays[rows + 2] = pool.biases;
}

// The index arrays of a dense batch. The layers of a step ask for the same ones.
struct DenseBatch {
  static const DenseBatch& of(int sequences, int queries, int keys, mx::Stream s) {
    // The caller holds the GIL. Never destroyed: MLX's allocator may go first.
    static auto& last = *new std::optional<DenseBatch>;
    const std::array sizes = {sequences, queries, keys, s.index};
    if (!last || last->sizes != sizes) {
      last = {
          sizes, mx::full({sequences}, keys, mx::int32, s),
          mx::arange(0, sequences * queries + 1, queries, s), mx::zeros({sequences}, mx::int32, s)};
    }
    return *last;
  }

  std::array<int, 4> sizes;
  mx::array lengths;
  mx::array cu_seqlens;
  mx::array no_padding;  // With it, padded and unpadded calls share their kernel variants.
};

// paged_attention on [B, H, L, D] queries. Each reshape is a view, but for several prompts.
mx::array attend_heads(Call call, Operands arrays, const mx::array& q, mx::Stream s) {
  const int sequences = q.shape(0), heads = q.shape(1), queries = q.shape(2);
  if (queries == 1) {
    call.has_token_axis = true;
    arrays[kQ] = &q;
    return paged_attention(call, arrays, s)[0];
  }
  const mx::array tokens =
      mx::reshape(mx::swapaxes(q, 1, 2, s), {sequences * queries, heads, q.shape(3)}, s);
  arrays[kQ] = &tokens;
  const mx::array out = paged_attention(call, arrays, s)[0];
  return mx::swapaxes(mx::reshape(out, {sequences, queries, heads, out.shape(2)}, s), 1, 2, s);
}

// Stock attention on a lone sequence whose keys lie in one run of slots, which needs no gather.
mx::array attend_in_place(
    const StockCall& stock, const Step& step, const Pool& k, const Pool& v, mx::Stream s) {
  const auto keys_in = [&](const mx::array& pool) {
    const int heads = pool.shape(2), size = pool.shape(3);
    const mx::array slots = mx::reshape(pool, {1, -1, heads, size}, s);
    const int first = *step.first_slot;
    return nb::cast(
        mx::swapaxes(
            mx::slice(slots, {0, first, 0, 0}, {1, first + step.count, heads, size}, s), 1, 2, s));
  };
  const nb::object out =
      stock.function(stock.queries, keys_in(*k.rows), keys_in(*v.rows), **stock.keywords);
  // While the table is in use, its blocks go to no other sequence.
  return mx::depends({nb::cast<mx::array>(out)}, {step.table})[0];
}

// Stock attention on a dequantized copy of one of mlx-lm's quantized caches.
mx::array attend_dequantized(const StockCall& stock, const Pool& k, const Pool& v) {
  const int bits = nb::cast<int>(stock.bits), group_size = nb::cast<int>(stock.group_size);
  const auto dequantized = [&](const Pool& pool) {
    return mx::dequantize(*pool.rows, *pool.scales, *pool.biases, group_size, bits);
  };
  const nb::object plain =
      nb::module_::import_("mlx.core.fast").attr("scaled_dot_product_attention");
  return nb::cast<mx::array>(plain(
      stock.queries, dequantized(k), dequantized(v), nb::arg("scale") = stock.scale,
      nb::arg("mask") = stock.mask));
}

std::optional<mx::array> try_to_attend(Watch& watch, MaskReader& masks, const StockCall& stock) {
  const PoolArguments read("accelerate");
  const auto give_up = [&](const char* why) {
    watch.note_attention(why);
    return std::nullopt;
  };
  const mx::array& q = read.array("queries", stock.queries);
  const Pool k = read.pool("keys", stock.keys);
  const Pool v = read.pool("values", stock.values);
  if (q.ndim() != 4 || k.rows->ndim() != 4 || k.rows->shape(0) != q.shape(0) || q.size() == 0 ||
      k.is_quantized() == (stock.bits.is_none() || stock.group_size.is_none())) {
    return give_up("its queries and keys are not batches of heads");
  }
  const int sequences = q.shape(0), queries = q.shape(2), keys = k.rows->shape(2);
  const std::optional<CausalMask> mask = masks.read(stock.mask, sequences, queries, keys);
  if (!mask) {
    return give_up("it has a mask of its own");
  }

  const mx::Stream s = mx::to_stream({});
  Call call = {read.real("scale", stock.scale), mask->window, {}, true, false, false};
  Operands arrays = {};
  arrays[kSinks] = read.optional_array("sinks", stock.sinks);
  // The Metal emulator runs on the CPU, but makes a GPU's choices.
  const bool on_gpu = backend_for(s.device).max_threadgroup_bytes() > 0;
  const bool is_long_prompt =
      on_gpu && queries > kMostQueries && int64_t(queries) * keys > kMostScores;
  const int64_t bits = k.is_quantized() ? read.integer("bits", stock.bits) : 0;
  bool is_faster = !is_long_prompt;

  const auto k_source = blocks::Gathered::match(*k.rows);
  const auto v_source = blocks::Gathered::match(*v.rows);
  const Step* step = k_source && v_source && k_source->columns == v_source->columns
      ? dynamic_cast<const Step*>(k_source->columns)
      : nullptr;
  if (step) {
    if (id_of(mask->padding) != id_of(step->padding) || queries != step->slots.shape(1)) {
      return give_up("its mask is not that of its cache");
    }
    set_pool(arrays, kKPool, k_source->pool);
    set_pool(arrays, kVPool, v_source->pool);
    arrays[kBlockTable] = &step->sequences.table;
    arrays[kKvLens] = &step->sequences.lengths;
    arrays[kCuSeqlens] = pointer_to(step->sequences.cu_seqlens);
    arrays[kKvStarts] = pointer_to(step->sequences.starts);
    if (v_source->pool.is_quantized()) {
      call.v_bits = 32 * v_source->pool.rows->shape(3) / v.rows->shape(3);
    }
    if (is_long_prompt && step->first_slot && !k_source->pool.is_quantized()) {
      return attend_in_place(stock, *step, k_source->pool, v_source->pool, s);
    }
  } else if (watch.is_paged) {
    return give_up("its keys or values change between the cache and attention");
  } else if (!watch.has_cache) {
    return give_up("it is given no cache of a known class");
  } else if (bits && is_long_prompt) {
    return attend_dequantized(stock, k, v);
  } else {
    is_faster = !on_gpu || bits || (mask->padding && queries <= kMostQueries);
    if (is_faster || watch.is_on_trial()) {
      const DenseBatch& batch = DenseBatch::of(sequences, queries, keys, s);
      call.heads_first = true;
      call.v_bits = bits ? std::optional(bits) : std::nullopt;
      set_pool(arrays, kKPool, k);
      set_pool(arrays, kVPool, v);
      arrays[kKvLens] = &batch.lengths;
      arrays[kCuSeqlens] = queries > 1 ? &batch.cu_seqlens : nullptr;
      arrays[kKvStarts] = mask->padding ? &*mask->padding : &batch.no_padding;
    }
  }
  // A trial asks whether the op takes the layer's arrays, whichever is faster for one token.
  if (!is_faster && !watch.is_on_trial()) {
    return std::nullopt;
  }

  if (watch.prefers_stock("attention", step, bits)) {
    return give_up(Watch::kSlower);
  }

  mx::array out = attend_heads(call, arrays, q, s);
  watch.note_use(
      "attention", q, k.rows->shape(1), out.shape(3), stock.sinks,
      step ? step->window : std::nullopt);
  watch.note_attention(nullptr);
  return out;
}

}  // namespace

std::optional<mx::array> attend(Watch& watch, MaskReader& masks, const StockCall& call) {
  // Stock attention takes whatever is refused here, or says why not.
  const auto refused = [&](const std::exception& error) {
    watch.note_attention(
        ("our attention refuses its arrays: " + std::string(error.what())).c_str());
    return std::nullopt;
  };
  try {
    return try_to_attend(watch, masks, call);
  } catch (const std::invalid_argument& error) {
    return refused(error);
  } catch (const nb::builtin_exception& error) {
    return refused(error);
  }
}

}  // namespace mlx_fused
