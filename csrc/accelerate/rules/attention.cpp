// paged_attention in the place of stock attention, where that is right and faster.
//
// Stock attention is one node on some devices and a dozen on others, and building it would cost a
// step as much as ours does. So this rule answers the call itself.
#include "csrc/accelerate/paged/cache.h"
#include "csrc/accelerate/rules/latent.h"
#include "csrc/accelerate/rules/masks.h"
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

// The index arrays of a dense batch. The layers of a step ask for the same ones.
struct DenseBatch {
  static const DenseBatch& of(Step& step, int sequences, int queries, int keys, mx::Stream s) {
    auto& last = step.memo<std::optional<DenseBatch>>();
    const auto upload = [&](int count, int first, int stride) {
      std::vector<int32_t> numbers(count);
      std::ranges::generate(numbers, [&] { return std::exchange(first, first + stride); });
      return backend_for(s.device).upload(numbers, s);
    };
    if (const std::array sizes = {sequences, queries, keys, s.index};
        !last || last->sizes != sizes) {
      last = {
          sizes, upload(sequences, keys, 0), upload(sequences + 1, 0, queries),
          upload(sequences, 0, 0)};
    }
    return *last;
  }

  std::array<int, 4> sizes;
  mx::array lengths;
  mx::array cu_seqlens;
  mx::array no_padding;  // With it, padded and unpadded calls share their kernel variants.
};

// paged_attention on [B, H, L, D] queries. Each reshape is a view, but for several prompts.
mx::array attend_heads(
    Call call, Operands arrays, const std::optional<Recent>& recent, mx::Stream s) {
  const auto run = [&] {
    return (
        recent ? paged_attention(call, arrays, *recent, s) : paged_attention(call, arrays, s))[0];
  };
  const mx::array& q = *arrays[kQ];
  const int sequences = q.shape(0), heads = q.shape(1), queries = q.shape(2);
  if (queries == 1) {
    call.has_token_axis = true;
    return run();
  }
  std::optional<mx::array> tokens[2];
  for (const Buffer which : {kQ, kQv}) {
    if (const mx::array* x = arrays[which]) {
      arrays[which] =
          &tokens[which == kQv].emplace(mx::flatten(mx::swapaxes(*x, 1, 2, s), 0, 1, s));
    }
  }
  const mx::array out = run();
  return mx::swapaxes(mx::reshape(out, {sequences, queries, heads, out.shape(2)}, s), 1, 2, s);
}

// Stock attention on a lone sequence whose keys lie in one run of slots, which needs no gather.
mx::array attend_in_place(const PythonCall& stock, const PagedKeys& paged, Pool k, Pool v) {
  const auto keys_in = [&](const mx::array& pool) {
    const int heads = pool.shape(2), size = pool.shape(3), first = *paged.first_slot;
    const mx::array slots = mx::reshape(pool, {1, -1, heads, size});
    return mx::swapaxes(
        mx::slice(slots, {0, first, 0, 0}, {1, first + paged.count, heads, size}), 1, 2);
  };
  const nb::object out =
      stock.function(stock.args[0], keys_in(*k.rows), keys_in(*v.rows), **stock.kwargs);
  // While the table is in use, its blocks go to no other sequence.
  return mx::depends({nb::cast<mx::array>(out)}, {paged.table})[0];
}

// Null unless the two are the gathers of one step of a paged cache.
const PagedKeys* paged_keys(const mx::array& k, const mx::array& v) {
  const auto k_source = blocks::Gathered::match(k), v_source = blocks::Gathered::match(v);
  return k_source && v_source && k_source->columns == v_source->columns
      ? dynamic_cast<const PagedKeys*>(k_source->columns)
      : nullptr;
}

// The arguments of stock attention. Keys and values are arrays, or quantized triples.
using Given = std::array<nb::handle, 11>;

// Returns [B, H, L, Dv], or nothing if the stock call is to run.
std::optional<mx::array> attend(Step& step, const PythonCall& stock, const Given& given) {
  const auto& [q_given, k_given, v_given, scale, mask_given, group, bits, sinks, window, fused, stream] =
      given;
  const PoolArguments read("accelerate");
  const auto give_up = [&](const auto& why) {
    step.declined(kAttention, why);
    return std::nullopt;
  };
  const mx::array& whole_q = read.array("queries", q_given);
  Pool k = read.pool("keys", k_given), v = read.pool("values", v_given);
  if (whole_q.ndim() != 4 || k.rows->ndim() != 4 || k.rows->shape(0) != whole_q.shape(0) ||
      whole_q.size() == 0 || k.is_quantized() == bits.is_none()) {
    return give_up("its queries and keys are not batches of heads");
  }
  const int sequences = whole_q.shape(0), queries = whole_q.shape(2), keys = k.rows->shape(2);
  const double factor = read.real("scale", scale);

  // To our op, MLA's rotary keys are K and its latents are V.
  auto latent = Latent::match(whole_q, *k.rows, *v.rows, as_array(mask_given), factor);
  nb::object own_mask = nb::borrow(mask_given);
  if (latent && paged_keys(*latent->rotary_keys, *latent->latents) &&
      latent->latents->shape(1) == 1 && latent->latents->shape(2) == keys) {
    // For a prompt, expanding the latents takes less arithmetic.
    if (queries > kMostQueries) {
      return std::nullopt;
    }
    k.rows = latent->rotary_keys;
    v.rows = latent->latents;
    if (as_array(mask_given)) {
      own_mask = latent->mask ? nb::cast(*latent->mask) : nb::none();
    }
  } else {
    latent.reset();
  }
  const mx::array& q = latent ? *latent->rotary_queries : whole_q;
  const int kv_heads = k.rows->shape(1);
  std::optional<CausalMask> mask =
      queries <= keys ? read_mask(step, own_mask, sequences, queries, keys) : std::nullopt;
  if (!mask || !stream.is_none()) {
    return give_up(mask ? "it gives attention a stream" : "it has a mask of its own");
  }
  if (const int64_t size = read.optional_integer("window_size", window).value_or(-1); size != -1) {
    mask->window = std::min(size, mask->window.value_or(size));
  }

  const mx::Stream s = mx::to_stream({});
  // The Metal emulator runs on the CPU, but makes a GPU's choices.
  const bool on_gpu = backend_for(s.device).max_threadgroup_bytes() > 0;
  const bool is_long_prompt =
      on_gpu && queries > kMostQueries && int64_t(queries) * keys > kMostScores;
  bool is_faster = !is_long_prompt;
  Call call = {factor, mask->window, {}, true, false, false};
  Operands arrays = {};
  arrays[kSinks] = read.optional_array("sinks", sinks);
  const auto qv = latent ? std::optional(latent->absorbed(s)) : std::nullopt;
  arrays[kQ] = &q;
  arrays[kQv] = pointer_to(qv);

  const PagedKeys* paged = paged_keys(*k.rows, *v.rows);
  std::optional<Recent> recent;
  if (paged) {
    if (id_of(mask->padding) != id_of(paged->padding) || queries != paged->tokens) {
      return give_up("its mask is not that of its cache");
    }
    const int v_size = v.rows->shape(3);
    const blocks::Source k_source = *blocks::Gathered::match(*k.rows);
    const blocks::Source v_source = *blocks::Gathered::match(*v.rows);
    k = k_source.pool;
    v = v_source.pool;
    if (const auto& indices = paged->sequences.recent) {
      if (!k_source.has_hadamard || v_source.has_hadamard) {
        return give_up("its 4-bit pools hold its values as they would keys");
      }
      recent.emplace(Recent{*k_source.recent, *v_source.recent, *indices, *paged->sequences.ends});
    }
    if (v.is_quantized()) {
      call.v_bits = 32 * v.rows->shape(3) / v_size;
    }
    if (is_long_prompt && paged->first_slot && !k.is_quantized() && stock.args.size() == 3) {
      return attend_in_place(stock, *paged, k, v);
    }
    arrays[kBlockTable] = &paged->sequences.table;
    arrays[kKvLens] = &paged->sequences.lengths;
    arrays[kCuSeqlens] = pointer_to(paged->sequences.cu_seqlens);
    arrays[kKvStarts] = pointer_to(paged->sequences.starts);
  } else if (!step.notes<PagedWrite>().empty()) {
    return give_up("its keys or values change between the cache and attention");
  } else if (keys == queries && !step.has_cache()) {
    return give_up("it is given no cache");
  } else if (k.is_quantized() && is_long_prompt) {
    const auto dequantized = nb::module_::import_("mlx.core").attr("dequantize");
    return nb::cast<mx::array>(nb::module_::import_("mlx.core.fast")
                                   .attr("scaled_dot_product_attention")(
                                       q_given, dequantized(*k_given, group, bits),
                                       dequantized(*v_given, group, bits), nb::arg("scale") = scale,
                                       nb::arg("mask") = mask_given));
  } else {
    is_faster = !on_gpu || k.is_quantized() || (mask->padding && queries <= kMostQueries);
  }
  // A trial asks whether the op takes the layer's arrays, whichever is faster for one token.
  if (!is_faster && !step.is_on_trial()) {
    return std::nullopt;
  }
  if (!paged) {
    const DenseBatch& batch = DenseBatch::of(step, sequences, queries, keys, s);
    call.heads_first = true;
    call.v_bits = read.optional_integer("bits", bits);
    arrays[kKvLens] = &batch.lengths;
    arrays[kCuSeqlens] = queries > 1 ? &batch.cu_seqlens : nullptr;
    arrays[kKvStarts] = mask->padding ? &*mask->padding : &batch.no_padding;
  }
  for (const auto& [rows, pool] : {std::pair(kKPool, k), std::pair(kVPool, v)}) {
    arrays[rows] = pool.rows;
    arrays[rows + 1] = pool.scales;
    arrays[rows + 2] = pool.biases;
  }
  mx::array out = attend_heads(call, arrays, recent, s);
  const nb::object why = step.refusal(
      kAttention, s, paged != nullptr, call.v_bits.value_or(0),
      k.is_quantized() ? q.shape(3) / k.scales->shape(3) : 0, code_of(&q), q.shape(1), kv_heads,
      q.shape(3), out.shape(3), code_of(arrays[kSinks]), paged ? paged->window.value_or(0) : 0,
      latent.has_value());
  if (!why.is_none() || !is_faster) {
    return give_up(why);
  }
  if (latent) {
    out = latent->expand(out, s);
  }
  step.applied(kAttention);
  return out;
}

// Stock attention takes whatever is refused here, or says why not.
nb::object answer(Step& step, const PythonCall& stock, const std::optional<Given>& given) {
  const auto refuse = [&](const std::exception& error) {
    step.declined(kAttention, nb::str("our attention refuses its arrays: {}").format(error.what()));
  };
  try {
    if (!given) {
      step.declined(kAttention, "it gives attention other arguments than mlx-lm does");
    } else if (std::optional<mx::array> out = attend(step, stock, *given)) {
      return nb::cast(std::move(*out));
    }
  } catch (const std::invalid_argument& error) {
    refuse(error);
  } catch (const nb::builtin_exception& error) {
    refuse(error);
  }
  return stock.run();
}

nb::object plain(Step& step, const PythonCall& stock) {
  return answer(
      step, stock,
      stock.read(
          {"q", "k", "v", "scale", "mask", "", "", "sinks", "window_size", "force_fused", "stream"},
          3));
}

nb::object quantized(Step& step, const PythonCall& stock) {
  return answer(
      step, stock,
      stock.read(
          {"queries", "q_keys", "q_values", "scale", "mask", "group_size", "bits", "", "", "", ""},
          7));
}

constexpr StandIn kStandIns[] = {
    {"mlx.core.fast", "scaled_dot_product_attention", plain},
    {"mlx_lm.models.base", "quantized_scaled_dot_product_attention", quantized}};

}  // namespace

const Rule kAttention = {"attention", kStandIns};

}  // namespace mlx_fused
