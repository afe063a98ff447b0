// What a rule is, and the table of them.
//
// A model's own code runs unchanged, and a rule then puts our ops in the place of what it built. A
// rule is pure: every array keeps its value, up to rounding, whoever holds it.
#pragma once

#include "csrc/accelerate/call.h"
#include "csrc/accelerate/graph.h"

namespace mlx_fused {

class Step;

// Takes the place of a stock function, whose arguments the graph does not keep, while a step runs.
// It either leaves a note for its rule's `rewrite`, or gives a result of its own at once.
struct StandIn {
  const char* module;
  const char* name;
  nb::object (*call)(Step& step, const PythonCall& stock);
};

struct Rule {
  const char* name;
  std::span<const StandIn> stand_ins = {};

  // Looks for matches in a graph, and replaces them. With stand-ins it gets the graph of each
  // hooked module in which notes were left, and without any, that of the whole step.
  void (*rewrite)(Step& step, Graph& graph) = nullptr;

  // Whether a whole step of this size can have a match. A prompt's graph takes long to search.
  bool (*suits)(size_t sequences, size_t tokens) = nullptr;
};

// The most tokens of a sequence in a decoding or verifying step.
constexpr int kMostNewTokens = 16;

extern const Rule kRopeCache, kAttention, kGatedDelta, kExperts, kRoute, kAddRmsNorm, kLinear,
    kHeadProducts;

// Where two rules could take the same sum, product or norm, the earlier one saves more launches.
inline constexpr const Rule* kRules[] = {&kRopeCache, &kAttention, &kGatedDelta, &kExperts,
                                         &kRoute,     &kLinear,    &kAddRmsNorm, &kHeadProducts};

}  // namespace mlx_fused
