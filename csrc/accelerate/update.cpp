// Updates one of mlx-lm's caches with one fused op.
//
// mlx-lm treats a cache's arrays as values, and copies, slices and trims them freely. So a write
// goes in place only if it appends to the buffers that this cache's last fused write produced: rows
// that no other holder of those buffers counts as filled. Any other write goes to a copy, which
// takes the buffer over for nothing if no one else refers to it, as a stock update does.
#include <algorithm>

#include "csrc/accelerate/binding.h"
#include "csrc/accelerate/pattern.h"
#include "csrc/accelerate/watch.h"
#include "csrc/core/binding.h"
#include "csrc/paged/arguments.h"
#include "mlx/ops.h"

namespace mlx_fused {
namespace {

// The keys or the values of a cache: the handles of one array, or of a quantized triple.
class Side {
 public:
  explicit Side(nb::object stored)
      : stored_(std::move(stored)), pool_(PoolArguments("accelerate").pool("The cache", stored_)) {}

  nb::handle first_handle() const { return pool_.scales ? nb::object(stored_[0]) : stored_; }
  const mx::array& first() const { return *pool_.rows; }

  Pool writable(bool in_place, mx::Stream s) {
    if (in_place) {
      return pool_;
    }
    copies_.reserve(3);
    for (const mx::array* part : parts()) {
      copies_.push_back(private_copy(*part, s));
    }
    return pool_.scales ? Pool{&copies_[0], &copies_[1], &copies_[2]} : Pool{&copies_[0]};
  }

  // Points the cache's handles at the next outputs, as a stock assignment to a slice would.
  void take(Arrays::const_iterator& output) const {
    for (const mx::array* part : parts()) {
      const_cast<mx::array*>(part)->overwrite_descriptor(*output++);
    }
  }

  nb::object first_rows(int rows, mx::Stream s) const {
    const auto view = [&](const mx::array* part) {
      mx::Shape stop = {
          part->shape(0), part->shape(1), std::min(part->shape(2), rows), part->shape(3)};
      return nb::cast(mx::slice(*part, {0, 0, 0, 0}, std::move(stop), s));
    };
    return pool_.scales ? nb::make_tuple(view(pool_.rows), view(pool_.scales), view(pool_.biases))
                        : view(pool_.rows);
  }

 private:
  mx::SmallVector<const mx::array*> parts() const {
    if (pool_.scales) {
      return {pool_.rows, pool_.scales, pool_.biases};
    }
    return {pool_.rows};
  }

  nb::object stored_;
  Pool pool_;
  Arrays copies_;
};

// A cache's right to append at `index`. It keeps no buffer alive.
class Claim {
 public:
  static Claim& of(nb::handle cache) {
    static const nb::handle name = interned("_mlx_fused_claim");
    nb::object claim = nb::getattr(cache, name, nb::none());
    if (claim.is_none()) {
      nb::setattr(cache, name, claim = nb::cast(Claim()));
    }
    return nb::cast<Claim&>(claim);
  }

  // Gives the right up, and says whether it held.
  bool spend(const Side& keys, const Side& values, int index) {
    return std::exchange(index_, -1) == index && keys_.is(keys) && values_.is(values);
  }

  void grant(const Side& keys, const Side& values, int index) {
    keys_.remember(keys);
    values_.remember(values);
    index_ = index;
  }

  void revoke() { index_ = -1; }

 private:
  // A node's address can be reused, and a handle can be pointed at another node, so both count.
  struct Mark {
    bool has_handle_of(const Side& side) const {
      return handle.is_valid() && handle().is(side.first_handle());
    }
    bool is(const Side& side) const { return node == side.first().id() && has_handle_of(side); }

    void remember(const Side& side) {
      if (!has_handle_of(side)) {
        handle = nb::weakref(side.first_handle());
      }
      node = side.first().id();
    }

    nb::object handle;
    uintptr_t node = 0;
  };

  Mark keys_;
  Mark values_;
  int index_ = -1;
};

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

// Writes the new tokens from row `index` on, and returns the first `rows` rows of the cache.
// Returns None, with the cache unchanged, if the stock update has to run.
nb::object update_cache(
    nb::handle cache,
    const mx::array& keys,
    const mx::array& values,
    int index,
    int rows,
    bool appends) {
  static const nb::handle keys_name = interned("keys");
  static const nb::handle values_name = interned("values");
  static const nb::handle fused_name = interned("fused");
  Claim& claim = Claim::of(cache);
  Watch* watch = Watch::current;
  const auto give_up = [&](const std::string& why) {
    claim.revoke();
    if (watch) {
      watch->note_obstacle(why.c_str());
    }
    return nb::none();
  };
  if (!watch) {
    return give_up("");
  }

  std::optional<Rotated> key = match_keys(*watch, keys);
  const bool swapped = !key;  // MLA caches its rotated part as the values.
  if (swapped && !(key = Rotated::match(values))) {
    return give_up(
        watch->rotated.empty() ? "it does not rotate its keys before the cache update"
                               : "its keys change between RoPE and the cache");
  }
  std::optional<Rotated> query;
  const nb::object query_handle = take_query(*watch, *key, query);
  if (!query || !query->rotates_as(*key)) {
    return give_up("it does not rotate its queries as it does its keys, before the cache update");
  }
  if (index < 0) {
    return give_up("its cache has to be rebuilt, or has a format that is not supported");
  }

  Side k_side(cache.attr(swapped ? values_name : keys_name));
  Side v_side(cache.attr(swapped ? keys_name : values_name));
  const int end = index + keys.shape(-2);
  if (k_side.first().ndim() != 4 || end > k_side.first().shape(2)) {
    return give_up("its cache has to grow");
  }
  const mx::Stream s = key->stream;
  const bool in_place = claim.spend(k_side, v_side, index) && appends;
  query->absorb_norm(key->norm_eps);
  key->absorb_norm(query->norm_eps);
  const rope::Norms norms = {
      query->norm, key->norm, std::max({query->norm_eps, key->norm_eps, 0.0f})};
  const rope::Update update = {
      key->source, swapped ? keys : values, k_side.writable(in_place, s),
      v_side.writable(in_place, s), true};
  Arrays outputs;
  try {
    outputs = rope::rope_cache(query->source, update, key->offset, index, key->rotary, norms, s);
  } catch (const std::invalid_argument& error) {
    return give_up(std::string("the fused op refuses its arrays: ") + error.what());
  }

  auto output = outputs.cbegin();
  nb::cast<mx::array&>(query_handle).overwrite_descriptor(*output++);
  k_side.take(output);
  v_side.take(output);
  claim.grant(k_side, v_side, end);
  watch->status[fused_name] = true;
  return nb::make_tuple(
      (swapped ? v_side : k_side).first_rows(rows, s),
      (swapped ? k_side : v_side).first_rows(rows, s));
}

}  // namespace

void define_cache_update(nb::module_& module) {
  nb::class_<Claim>(module, "Claim")
      // A deep copy of a cache shares its buffers, so both lose the right.
      .def("__deepcopy__", [](Claim& claim, nb::handle) { claim.revoke(); })
      .def("__reduce__", [](nb::handle) {
        return Tuple<nb::any, nb::any>(nb::make_tuple(nb::none().type(), nb::tuple()));
      });
  module.def(
      "update_cache", update_cache,
      nb::sig(
          "def update_cache(cache: object, keys: mlx.core.array, values: mlx.core.array, "
          "index: int, rows: int, appends: bool, /) -> tuple[typing.Any, typing.Any] | None"));
}

}  // namespace mlx_fused
