// Updates one of mlx-lm's caches with one fused op.
//
// mlx-lm treats a cache's arrays as values, and copies, slices and trims them freely. So a write
// goes in place only if it appends to the buffers that this cache's last fused write produced: rows
// that no other holder of those buffers counts as filled. Any other write goes to a copy, which
// takes the buffer over for nothing if no one else refers to it, as a stock update does.
#include <algorithm>

#include "csrc/accelerate/binding.h"
#include "csrc/accelerate/fusion.h"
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
  Claim& claim = Claim::of(cache);
  Watch* watch = Watch::current;
  const auto give_up = [&](const char* why = nullptr) {
    claim.revoke();
    if (why) {
      watch->note_obstacle(why);
    }
    return nb::none();
  };
  std::optional<Fusion> fusion = watch ? Fusion::find(*watch, keys, values) : std::nullopt;
  if (!fusion) {
    return give_up();
  }
  if (index < 0) {
    return give_up("its cache has to be rebuilt, or has a format that is not supported");
  }

  const bool swapped = fusion->is_swapped();
  Side k_side(cache.attr(swapped ? values_name : keys_name));
  Side v_side(cache.attr(swapped ? keys_name : values_name));
  const int end = index + keys.shape(-2);
  if (k_side.first().ndim() != 4 || end > k_side.first().shape(2)) {
    return give_up("its cache has to grow");
  }
  const mx::Stream s = fusion->stream();
  const bool in_place = claim.spend(k_side, v_side, index) && appends;
  const Arrays outputs =
      fusion->write(k_side.writable(in_place, s), v_side.writable(in_place, s), {.index = index});
  if (outputs.empty()) {
    return give_up();
  }

  auto output = outputs.cbegin();
  k_side.take(output);
  v_side.take(output);
  claim.grant(k_side, v_side, end);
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
