// The arguments of the RoPE family: rope_pool_fused, Rotary, rope, append_kv and locate_tokens.
// Strides count elements.
#pragma once

#include "kernels/paged/args.h"

namespace mlx_fused {
namespace rope {

// How a token finds its position and its place in the pools.
enum Locator : uint32_t {
  kListed,      // positions[token] and slots[token].
  kSequential,  // offsets[b] + l, and slots[b, l] or else row first_index + l of block b.
  kRagged,      // From seqlens, cu_seqlens and the block table.
};

// What the `angles` buffer holds.
enum AngleSource : uint32_t {
  kTurns,      // uint64 [pairs + kPairPadding]: turns per position, in units of 2^-64.
  kTurnsAxes,  // The same, then as many uint8: the row of `positions` that each pair reads.
  kFreqs,      // float32 [pairs]: divisors of the position.
  kTable,      // float32 [max_position, pairs, 2]: cos and sin.
};

// What the kernel is specialised for.
struct Options {
  uint32_t access;  // An Access.
  uint32_t norm;    // Some part has a norm, or a bias.
  uint32_t quantize;
  uint32_t traditional;
  uint32_t locator;  // A Locator.
  uint32_t angles;   // An AngleSource.
  uint32_t heads_per_thread;
  uint32_t only_part;  // The one part of a dispatch on the split path, or kParts for all three.
};

struct LocateArgs {
  IndexArray positions;   // kListed
  IndexArray slots;       // kListed and kSequential
  IndexArray offsets;     // kSequential
  IndexArray seqlens;     // kRagged
  IndexArray cu_seqlens;  // kRagged
  Paging paging;
  int64_t first_position;  // kSequential. With kListed, these two stand in for the positions and
  uint32_t first_index;    // the slots of a lone token, if the host has read them.
  uint32_t sequences;      // kRagged
  uint32_t tokens;
  uint32_t unused;
};
static_assert(sizeof(LocateArgs) == 192, "host and device must agree");

struct AngleArgs {
  uint64_t scale_turns;    // kFreqs: scale / 2 pi is scale_turns * 2^(scale_exponent - 64),
  int32_t scale_exponent;  // without its sign, which is folded into sin_factor.
  uint32_t max_position;   // kTable
  int64_t freq_stride;     // kFreqs
  float cos_factor;        // mscale
  float sin_factor;        // mscale, negated to rotate backwards
};

// Q, K and V are parts 0, 1 and 2 of a call, and operands 0 to 2 of its sequence axes.
enum : uint32_t { kPartQ, kPartK, kPartV, kParts };
enum : uint32_t { kOffsetsOperand = kParts };

enum : uint32_t {
  // Each head costs a thread eight registers.
  kMaxHeadsPerThread = 4,
  // Tables of turns and axes go on for this many pairs, so that a lane need not stop at the last.
  kPairPadding = 8,
};

// On a GPU, `lanes` threads share a bundle of one token's heads: bundle b has heads b, b + bundles
// and so on, up to heads_per_thread of them. So neighbouring threads touch neighbouring memory.
// An item is one lane of one bundle, and is the work of one thread.
struct Part {
  uint32_t heads;
  uint32_t size;   // Features in a head.
  uint32_t start;  // The first rotated feature.
  uint32_t dims;   // Rotated features.
  uint32_t has_out;
  uint32_t has_pool;

  uint32_t first_threadgroup;
  uint32_t items_per_threadgroup;
  uint32_t items;
  uint32_t unused;
  Divisor lanes;
  Divisor bundles;  // Per token.

  int64_t in_token;
  int64_t in_head;
  int64_t in_feature;
  int64_t out_sequence;
  int64_t out_token;
  int64_t out_head;
  Weights bias;  // Of the projection, for each feature of each head. The sum is rounded.
  Weights norm;
  PoolArgs pool;
};

struct RopeArgs {
  Divisor length;  // Tokens in a sequence.
  float norm_eps;
  uint32_t first_row_chunk;  // In threadgroup memory, rows follow this many chunks of notes.
  uint32_t recent_capacity;  // The slots of the contiguous pools that get K and V unquantized too.
  AngleArgs angle;
  LocateArgs locate;
  IndexArray recent_slots;
  Part parts[kParts];
  Axes sequences;
};
static_assert(sizeof(RopeArgs) == 1336, "host and device must agree");

// Binding indices, in the order of RopeBuffers' pointers. Inputs come first.
enum RopeBuffer : uint32_t {
  kPositions,
  kSlots,
  kOffsets,
  kSeqlens,
  kCuSeqlens,
  kBlockTable,
  kAngles,
  kQ,
  kK,
  kV,
  kQNorm,
  kKNorm,
  kQBias,
  kKBias,
  kVBias,
  kRecentSlots,
  kKPool,
  kKScales,
  kKBiases,
  kVPool,
  kVScales,
  kVBiases,
  kKRecent,
  kVRecent,
  kQOut,
  kKOut,
  kRopeBuffers,
};

struct IndexBuffers {
  const MF_DEVICE uint8_t* positions;
  const MF_DEVICE uint8_t* slots;
  const MF_DEVICE uint8_t* offsets;
  const MF_DEVICE uint8_t* seqlens;
  const MF_DEVICE uint8_t* cu_seqlens;
  const MF_DEVICE uint8_t* block_table;
};

template <typename T>
struct RopeBuffers {
  IndexBuffers indices;
  const MF_DEVICE uint8_t* angles;
  const MF_DEVICE typename T::Bits* q;
  const MF_DEVICE typename T::Bits* k;
  const MF_DEVICE typename T::Bits* v;
  const MF_DEVICE typename T::Bits* q_norm;
  const MF_DEVICE typename T::Bits* k_norm;
  const MF_DEVICE typename T::Bits* q_bias;
  const MF_DEVICE typename T::Bits* k_bias;
  const MF_DEVICE typename T::Bits* v_bias;
  const MF_DEVICE uint8_t* recent_slots;
  PoolBuffers<T> k_pool;
  PoolBuffers<T> v_pool;
  MF_DEVICE typename T::Bits* k_recent;
  MF_DEVICE typename T::Bits* v_recent;
  MF_DEVICE typename T::Bits* q_out;
  MF_DEVICE typename T::Bits* k_out;
};

// locate_tokens has the index arrays at the same indices, and then its outputs.
enum LocateBuffer : uint32_t { kPositionsOut = kBlockTable + 1, kSlotsOut, kLocateBuffers };

struct LocateBuffers {
  IndexBuffers indices;
  MF_DEVICE int32_t* positions_out;
  MF_DEVICE int32_t* slots_out;
};

}  // namespace rope
}  // namespace mlx_fused
