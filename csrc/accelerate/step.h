// A step is one call of an accelerated model, or of a part of it. The rules apply while it lasts.
//
// This is in C++ because a decoding step is bound by the host: written in Python, the rules would
// cost more than the launches that they save.
#pragma once

#include <any>
#include <typeindex>

#include "csrc/accelerate/rules.h"

namespace mlx_fused {

inline const mx::array* pointer_to(const std::optional<mx::array>& x) { return x ? &*x : nullptr; }
inline uintptr_t id_of(const std::optional<mx::array>& x) { return x ? x->id() : 0; }

// A dtype as one of the numbers that `refusal` takes.
inline int code_of(const mx::array* x) {
  return !x ? 0 : x->dtype() == mx::float32 ? 1 : x->dtype() == mx::float16 ? 2 : 3;
}

class Step {
 public:
  // The step of this thread. Null if it has none, or is inside a transform.
  static Step* current();

  // Without a judge, no rule applies. An observer takes notes for the report of accelerate.
  // Bit i of `searched` says whether the whole step's graph is searched for rule i.
  Step(nb::handle judge, nb::handle observer, int searched, bool has_cache);
  ~Step();

  // Calls a hooked module, and applies the rules to what it has built.
  nb::object call(const PythonCall& module, bool is_outermost);

  bool applies_rules() const { return !judge_.is_none(); }
  bool is_on_trial() const { return !observer_.is_none(); }
  bool has_cache() const { return has_cache_; }

  // Why the start-up check or the tuning leaves a kernel to stock at these sizes, or None.
  // startup/gate.py has a reader of the sizes for each rule.
  nb::object refusal(const Rule& rule, mx::Stream stream, auto... sizes) const {
    return judge_(int(stream.device.type), rule.name, sizes...);
  }

  // A fact about a call, which lasts until the innermost hooked module returns.
  void add_note(std::any note) { notes_.push_back(std::move(note)); }

  template <typename T>
  std::vector<T*> notes() {
    std::vector<T*> found;
    for (std::any& note : notes_) {
      if (T* one = std::any_cast<T>(&note)) {
        found.push_back(one);
      }
    }
    return found;
  }

  // The step's one value of this type, for what its layers can share.
  template <typename T>
  T& memo() {
    std::any& kept = memos_[typeid(T)];
    return kept.has_value() ? *std::any_cast<T>(&kept) : kept.emplace<T>();
  }

  // These only tell the observer, which keeps a layer's first reason. A reason of None says that
  // the rule takes other calls of this layer.
  void applied(const Rule& rule) const { observe("applied", rule.name); }
  void declined(const Rule& rule, const auto& why) const { observe("declined", rule.name, why); }
  void observe(const char* event, const auto&... parts) const {
    if (is_on_trial()) {
      observer_.attr(event)(parts...);
    }
  }

 private:
  nb::handle judge_, observer_;
  int searched_;
  bool has_cache_;
  Step* outer_;
  Arrays given_;  // What was pending before the step began, in the order of the ids.
  std::vector<std::any> notes_;
  std::unordered_map<std::type_index, std::any> memos_;
};

}  // namespace mlx_fused
