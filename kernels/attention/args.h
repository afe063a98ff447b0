// What the host hands to the kernels of paged_attention.
//
// The queries of a sequence, times the query heads that share a KV head, are the *columns* of its
// work. Its keys are taken in *tiles* of 64, and a *span* is as many tiles as one task takes.
#pragma once

#include "kernels/paged/args.h"

namespace mlx_fused {
namespace attention {

enum Buffer : uint32_t {
  kKvLens,
  kCuSeqlens,
  kKvStarts,
  kKvEnds,
  kBlockTable,
  kQ,
  kQv,
  kSinks,
  kPrior,
  kPriorLse,
  kKPool,
  kKScales,
  kKBiases,
  kVPool,
  kVScales,
  kVBiases,
  kOut,
  kLse,
  kPartials,
  kBuffers
};

struct IndexBuffers {
  const MF_DEVICE uint8_t* kv_lens;
  const MF_DEVICE uint8_t* cu_seqlens;
  const MF_DEVICE uint8_t* kv_starts;
  const MF_DEVICE uint8_t* kv_ends;
  const MF_DEVICE uint8_t* block_table;
};

template <typename T>
struct Buffers {
  IndexBuffers indices;
  const MF_DEVICE typename T::Bits* q;
  const MF_DEVICE typename T::Bits* qv;
  const MF_DEVICE typename T::Bits* sinks;
  const MF_DEVICE typename T::Bits* prior;  // The `out` and the `lse` of a call on other keys.
  const MF_DEVICE float* prior_lse;
  PoolInputs<T> k_pool;
  PoolInputs<T> v_pool;
  MF_DEVICE typename T::Bits* out;
  MF_DEVICE float* lse;
  MF_DEVICE float* partials;
};

enum : uint32_t {
  kTileKeys = kOffsetRows,
  kSimdgroups = 4,
  kAttendThreads = kSimdgroups * kSimdWidth,
  // A sequence with more queries than this is a prompt. It has columns enough to fill a GPU, so
  // its keys are not split.
  kFewQueries = 16,
  // Short spans end a lone sequence sooner, and long ones waste less of a large batch's time on
  // starting. So spans grow from kFewestTiles to Splitting::usual_tiles while there are
  // Splitting::usual_spans of them, and then in number, up to Splitting::most_spans.
  kFewestTiles = 2,
  // Up to this many tiles, the launch that merges spans would cost more than they save.
  kUnsplitTiles = 4,
  // Up to this many queries of a sequence each get as many spans as a single one does.
  kQueriesWithAllSpans = 4,
  // A threadgroup of the merge takes this many features of one head.
  kMergeFeatures = 4 * kSimdWidth,
  kMergers = kMaxThreads / kSimdWidth,  // Its SIMD groups, at most.
  kSpansAtOnce = 8,
  kPartialBytes = 24,  // What each of its threads has of threadgroup memory.
  // The CPU's queries and sums for this many columns stay in its second-level cache.
  kCpuColumns = 64,
};

struct Options {
  uint32_t k_bits;
  uint32_t v_bits;
  // Whole rows are contiguous and aligned to a chunk, and have a multiple of eight features.
  uint32_t k_is_whole;
  uint32_t v_is_whole;
  uint32_t capped;
  // The same as in Args. As constants they spare a tile its tests for the end of a row.
  uint32_t k_size;
  uint32_t v_size;
  uint32_t has_qv;  // A score has a second product, of qv and the key's row of V.
};

// Which keys each query sees.
struct Batch {
  IndexArray kv_lens;
  IndexArray cu_seqlens;
  IndexArray kv_starts;
  IndexArray kv_ends;  // The keys before these are never left to the prior.
  Paging paging;
  int64_t known_lengths[2];  // They take the place of kv_lens if that is no array.
  int64_t window;
  uint32_t sequences;
  uint32_t tokens;
  uint32_t capacity;  // No key past this many has a block.
  uint32_t causal;
  uint32_t left_to_prior;  // Each query's last keys. It is zero without a prior.
  uint32_t unused;
};

// How sequences are split, and where the results of their spans wait for the merge. A slot has
// `pitch` floats for each query head: its sums, and in the last four the Softmax that goes with
// them.
struct Splitting {
  uint32_t most_spans;  // At least usual_spans.
  uint32_t usual_spans;
  uint32_t usual_tiles;
  uint32_t stretch;          // Spans are this many times their usual length.
  uint32_t slots_per_token;  // One of these two is zero.
  uint32_t slots_per_sequence;
  uint32_t pitch;
};

// Where the arrays of a Workspace begin in threadgroup memory, in chunks. The weights come first.
struct Layout {
  uint32_t exchange;
  uint32_t seen;
  uint32_t votes;
  uint32_t k_offsets;
  uint32_t v_offsets;  // Two sets, for even and odd tiles.
  uint32_t queries;
  uint32_t qv;
};

// The queries are an operand for every 32 features, and an even number of them. A lane's runs of
// quantized keys are spread over all operands of one fetch, so those come in whole fetches.
MF_FUNC uint32_t query_operands(uint32_t k_size, uint32_t k_bits, uint32_t itemsize) {
  const uint32_t together = k_bits ? 8 / itemsize : 2;
  return (k_size + 32 * together - 1) / (32 * together) * together;
}

// What differs between the launches of one call.
struct Partition {
  uint32_t prompts;         // Whether it takes the prompts, or else the other sequences.
  uint32_t fewest_queries;  // A sequence with fewer or more is left to another launch.
  uint32_t most_queries;
  uint32_t columns;  // The most in one task: a power of two.
  uint32_t workers;  // For each KV head: in all if it takes prompts, or else for each sequence.
  uint32_t first_feature;  // Of V.
  Layout layout;
};

// Strides count elements.
struct QueryArgs {
  int64_t token;
  int64_t head;
  int64_t feature;
  uint32_t is_whole;
  uint32_t unused;
};

struct Args {
  Batch batch;
  PoolArgs k_pool;
  PoolArgs v_pool;
  QueryArgs q;
  QueryArgs qv;
  Weights sinks;
  Divisor group;  // The query heads for each KV head.
  Divisor kv_heads;
  uint32_t k_size;
  uint32_t v_size;
  uint32_t has_qv;
  uint32_t has_lse;
  float scale;  // Makes q . k a score in units of ln 2, or with a cap the argument of tanh.
  float cap;    // In units of ln 2.
  Splitting splitting;
  Partition partition;
};
static_assert(sizeof(Args) == 624, "host and device must agree");

// Only the shapes with at least this many features for a lane have the code for qv.
enum : uint32_t { kFewestFeaturesWithQv = 8 };

// The shapes with this many columns are for a lone query of few heads, on quantized pools.
enum : uint32_t { kDirectColumns = 2 };

// clang-format off
// The shapes of the GPU kernel, as X(the features of V that a lane sums, columns, registers). The
// registers are what the shape needs of a GPU, in the sense of Backend::max_registers.
#define MF_SHAPES_FOR_ANY_GPU(X) \
  X(2, 2, 128) X(4, 2, 128) X(8, 2, 128) \
  X(2, 8, 128) X(2, 32, 128) X(4, 8, 128) X(4, 16, 128) X(8, 8, 128) X(16, 8, 128)
#define MF_SHAPES(X) \
  MF_SHAPES_FOR_ANY_GPU(X) X(2, 64, 255) X(4, 64, 255) X(8, 32, 255) X(16, 16, 255)
#define MF_SHAPE_NAME(features, columns) "attend_" #features "x" #columns
// clang-format on

}  // namespace attention
}  // namespace mlx_fused
