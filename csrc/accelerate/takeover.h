// Runs paged_attention in the place of stock attention, while an attention module is watched.
//
// Model files import mlx-lm's attention function by name. It looks up the two functions that do
// the work at each call, so those are the ones that are replaced.
#pragma once

#include "csrc/accelerate/changes.h"
#include "csrc/accelerate/masks.h"

namespace mlx_fused {

// Never destroyed, since a stand-in may be kept by code that saw it in its place.
class Takeover {
 public:
  // `plain` and `quantized` are each a tuple (module, name, is_original).
  Takeover(nb::handle plain, nb::handle quantized, nb::object make_mask);

  // The stand-ins are in place while any thread has one of these.
  class Scope {
   public:
    explicit Scope(Takeover& takeover);
    ~Scope();

   private:
    Takeover& takeover_;
  };

  bool is_patched() const { return !functions_[0].is_replaced; }

 private:
  struct Function {
    Function(Takeover& takeover, nb::handle original, bool quantized);

    nb::dict module;
    nb::object name;
    Originals original;
    nb::object stand_in;
    nb::object stock;
    bool is_replaced = false;  // A patch is left where it is.
  };

  Function functions_[2];
  MaskReader masks_;
  int scopes_ = 0;  // The GIL guards it.
};

}  // namespace mlx_fused
