// Turns one call of stock attention into one of paged_attention, where that is right and faster.
#pragma once

#include "csrc/accelerate/masks.h"
#include "csrc/accelerate/watch.h"

namespace mlx_fused {

// Stock attention and its arguments. Keys and values are arrays, or quantized triples.
struct StockCall {
  nb::handle function;
  nb::handle keywords;  // All of them, as they were given.
  nb::handle queries;
  nb::handle keys;
  nb::handle values;
  nb::handle scale;
  nb::handle mask = Py_None;
  nb::handle sinks = Py_None;
  nb::handle bits = Py_None;
  nb::handle group_size = Py_None;
};

// Returns [B, H, L, Dv], or nothing if stock attention is to run.
std::optional<mx::array> attend(Watch& watch, MaskReader& masks, const StockCall& call);

}  // namespace mlx_fused
