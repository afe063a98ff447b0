#include "csrc/accelerate/fusion.h"

#include <algorithm>

#include "csrc/core/arguments.h"

namespace mlx_fused {
namespace {

// How the keys came to be, if they are one of this call's rotations, or the norm of one.
std::optional<Rotated> match_keys(const Watch& watch, const mx::array& keys) {
  std::optional<Rotated> key = Rotated::match(keys);
  for (auto handle = watch.rotated.rbegin(); !key && handle != watch.rotated.rend(); ++handle) {
    key = Rotated::match_then_norm(*as_array(*handle), keys);
  }
  return key;
}

// The one other array that this call has rotated, beside the keys.
nb::object take_query(Watch& watch, const Rotated& key, std::optional<Rotated>& query) {
  std::vector<nb::object> others = std::exchange(watch.rotated, {});
  std::erase_if(others, [&](nb::handle handle) { return as_array(handle)->id() == key.id; });
  query = others.size() == 1 ? Rotated::match(*as_array(others[0])) : std::nullopt;
  return query ? others[0] : nb::object();
}

}  // namespace

std::optional<Fusion> Fusion::find(Watch& watch, const mx::array& keys, const mx::array& values) {
  std::optional<Rotated> key = match_keys(watch, keys);
  const bool swapped = !key;
  if (swapped && !(key = Rotated::match(values))) {
    watch.note_obstacle(
        watch.rotated.empty() ? "it does not rotate its keys before the cache update"
                              : "its keys change between RoPE and the cache");
    return std::nullopt;
  }
  std::optional<Rotated> query;
  nb::object handle = take_query(watch, *key, query);
  if (!query || !query->rotates_as(*key)) {
    watch.note_obstacle(
        "it does not rotate its queries as it does its keys, before the cache update");
    return std::nullopt;
  }
  return Fusion(
      watch, std::move(*key), std::move(*query), std::move(handle), swapped ? keys : values,
      swapped);
}

Arrays Fusion::write(const Pool& k_pool, const Pool& v_pool, rope::Destination destination) {
  static const nb::handle fused_name = interned("fused");
  query_.absorb_norm(key_.norm_eps);
  key_.absorb_norm(query_.norm_eps);
  const rope::Norms norms = {
      query_.norm, key_.norm, std::max({query_.norm_eps, key_.norm_eps, 0.0f})};
  const rope::Update update = {key_.source, v_, k_pool, v_pool, !destination.slots};
  Arrays outputs;
  try {
    outputs = rope::rope_cache(
        query_.source, update, key_.offset, destination, key_.rotary, norms, stream());
  } catch (const std::invalid_argument& error) {
    watch_.note_obstacle(("the fused op refuses its arrays: " + std::string(error.what())).c_str());
    return {};
  }
  if (watch_.is_on_trial()) {
    const rope::RotarySettings& r = key_.rotary.settings;
    const auto weights = [](const mx::array* x) {
      return x ? nb::cast(mx::array(*x)) : nb::none();
    };
    watch_.note_use(
        "fused write", query_.source, v_, nb::make_tuple(r.dims, r.traditional, r.args.cos_factor),
        weights(norms.q), weights(norms.k));
  }
  nb::cast<mx::array&>(query_handle_).overwrite_descriptor(outputs[0]);
  outputs.erase(outputs.begin());
  watch_.status[fused_name] = true;
  return outputs;
}

}  // namespace mlx_fused
