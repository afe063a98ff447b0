// The state that accelerate's hooks share while an attention module runs.
//
// The hooks are in C++ because a decoding step is bound by the host: written in Python, they cost
// more than the launches that they save.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

namespace mlx_fused {

namespace nb = nanobind;

// An attribute name that is hashed once.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

inline nb::dict attributes_of(nb::handle object) {
  static const nb::handle name = interned("__dict__");
  return nb::borrow<nb::dict>(object.attr(name));
}

struct Watch {
  // The innermost attention call of this thread, or null. Also null inside a transform.
  static inline thread_local Watch* current = nullptr;

  void note_obstacle(const char* why) {
    static const nb::handle name = interned("obstacle");
    status[name] = nb::str(why);
  }

  bool is_on_trial() const { return trial.is_valid(); }

  // Why stock attention runs, or null if ours does.
  void note_attention(const char* why) {
    if (is_on_trial()) {
      trial.attr("attention") = why ? nb::object(nb::str(why)) : nb::none();
    }
  }

  // Tells the start-up check of a call that a kernel takes. It has a reader for each `kind`.
  template <typename... Parts>
  void note_use(const char* kind, const Parts&... parts) {
    if (is_on_trial()) {
      trial.attr("note_use")(kind, is_paged, parts...);
    }
  }

  // Whether the tuning found stock MLX clearly faster on this cache. `bits` is 0 unless it is one
  // of mlx-lm's quantized ones.
  bool prefers_stock(const char* kernel, bool paged, int64_t bits) const {
    if (!slower.is_valid()) {
      return false;
    }
    const std::string cache = paged ? "paged" : bits ? std::to_string(bits) + "-bit" : "dense";
    return nb::borrow<nb::set>(slower).contains(nb::make_tuple(kernel, cache.c_str()));
  }

  static constexpr const char* kSlower = "stock MLX is faster on this device";

  nb::dict status;         // The module's own: gets "fused", or the last "obstacle".
  nb::object trial;        // While accelerate tries the model, takes notes for its report.
  nb::object slower;       // If the tuning left anything out: those pairs of a kernel and a cache.
  bool has_cache = false;  // Of a known class.
  bool is_paged = false;
  bool fuses = false;  // Its cache takes the lazy ops of its norm and RoPE modules.
  bool attends = true;
  std::vector<nb::object> rotated;  // The handles that its RoPE modules have returned.
};

}  // namespace mlx_fused
