// The arguments of the gated delta step. Strides count elements; outputs are contiguous.
#pragma once

#include "kernels/common/args.h"
#include "kernels/common/floats.h"

namespace mlx_fused {
namespace delta {

enum : uint32_t {
  kMaxKeySize = 256,
  kMaxValueSize = 512,
  kMaxTaps = 8,
  // On a GPU this many lanes share a row of the state, in turns of four floats each.
  kRowLanes = 8,
  kTurn = 4 * kRowLanes,
};

// What a kernel is specialised for.
struct Options {
  uint32_t access;  // kWhole or kByElement, for the state.
  uint32_t turns;   // That cover a key.
  uint32_t taps;
  uint32_t has_feature_gates;
};

// The channels of the convolution. They lie in one array, or each part has its own.
enum Part : uint32_t { kQueries, kKeys, kValues, kParts };

// Binding indices, in the order of Buffers' pointers.
enum Buffer : uint32_t {
  kInputs,
  kWindows = kInputs + 3,
  kTaps = kWindows + 3,
  kA = kTaps + 3,
  kB,
  kZ,
  kALog,
  kDtBias,
  kNormWeight,
  kMask,
  kState,
  kOut,
  kNextState,
  kNextWindows,
  kBuffers = kNextWindows + 3,
};

template <typename T>
struct Buffers {
  const MF_DEVICE typename T::Bits* inputs[kParts];
  const MF_DEVICE typename T::Bits* windows[kParts];
  const MF_DEVICE typename T::Bits* taps[kParts];
  const MF_DEVICE uint8_t* a;
  const MF_DEVICE uint8_t* b;
  const MF_DEVICE uint8_t* z;
  const MF_DEVICE uint8_t* a_log;
  const MF_DEVICE uint8_t* dt_bias;
  const MF_DEVICE uint8_t* norm_weight;
  const MF_DEVICE uint8_t* mask;
  const MF_DEVICE uint32_t* state;
  MF_DEVICE typename T::Bits* out;
  MF_DEVICE uint32_t* next_state;
  MF_DEVICE typename T::Bits* next_windows[kParts];
};

// An array as [sequence, token, head, feature]. An axis that it lacks has a stride of zero. Windows
// and taps count their places as tokens, and the state its rows.
struct Operand {
  int64_t sequence;
  int64_t token;
  int64_t head;
  int64_t feature;
  uint32_t type;  // A FloatType. A mask has any but kNoFloats.
  uint32_t unused;
};

struct Settings {
  uint32_t key_heads;
  uint32_t is_sigmoid_gate;  // Or else the output's gate is SiLU.
  uint32_t has_lower_bound;
  float lower_bound;
  float beta_scale;
  float gains[2];  // Of the queries and the keys, after an RMSNorm without weights.
  float qk_eps;    // That norm's.
  float norm_eps;
  uint32_t unused;
};

struct Args {
  Settings settings;
  uint32_t tokens;
  uint32_t value_heads;
  uint32_t key_size;
  uint32_t value_size;
  uint32_t arrays;       // 1 or kParts.
  uint32_t pass_tokens;  // As many as threadgroup memory holds.
  uint32_t is_in_place;  // The next state starts as the given one, whose buffer it has taken over.
  uint32_t unused;
  uint32_t first_channel[kParts];
  uint32_t channels[kParts];  // Of each array.
  Operand inputs[kParts];
  Operand windows[kParts];
  Operand taps[kParts];
  Operand a;
  Operand b;
  Operand z;
  Operand a_log;
  Operand dt_bias;
  Operand norm_weight;
  Operand mask;
  Operand state;
};
static_assert(sizeof(Args) == 776, "host and device must agree");

// Where one token's numbers for one value head lie in working memory, in floats. The query comes
// first. It and the key are followed by zeros up to a whole turn.
struct Layout {
  uint32_t key;
  uint32_t decay;
  uint32_t value;
  uint32_t result;
  uint32_t scalars;  // The factors that normalise the query and the key, and then beta.
  uint32_t size;
};

MF_FUNC Layout layout_of(uint32_t turns, uint32_t value_size) {
  const uint32_t key = turns * kTurn;
  const uint32_t value = (value_size + 3) / 4 * 4;
  const uint32_t scalars = 3 * key + 2 * value;
  const Layout layout = {key, 2 * key, 3 * key, 3 * key + value, scalars, scalars + 4};
  return layout;
}

}  // namespace delta
}  // namespace mlx_fused
