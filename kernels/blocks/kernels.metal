// The Metal entry points of copy_blocks and the gather. They only collect what the bodies take.
#include "kernels/blocks/gpu.h"
#include "kernels/blocks/gpu_gather.h"
#include "kernels/common/entry.metal"

// clang-format off
#define MF_PAIR_BUFFERS(X)                                          \
  X(copy, const device uint8_t, sources, blocks::kSources, sources) \
  X(copy, const device uint8_t, targets, blocks::kTargets, targets)

#define MF_POOL(X, i) X(copy, device uint8_t, pool_##i, blocks::kFirstPool + i, i)
#define MF_POOL_BUFFERS(X)                                                                  \
  MF_POOL(X, 0) MF_POOL(X, 1) MF_POOL(X, 2) MF_POOL(X, 3) MF_POOL(X, 4) MF_POOL(X, 5)       \
  MF_POOL(X, 6) MF_POOL(X, 7) MF_POOL(X, 8) MF_POOL(X, 9) MF_POOL(X, 10) MF_POOL(X, 11)     \
  MF_POOL(X, 12) MF_POOL(X, 13) MF_POOL(X, 14) MF_POOL(X, 15) MF_POOL(X, 16) MF_POOL(X, 17) \
  MF_POOL(X, 18) MF_POOL(X, 19) MF_POOL(X, 20) MF_POOL(X, 21) MF_POOL(X, 22) MF_POOL(X, 23)

// An array of the pointers, indexed at run time, would go to each thread's stack.
#define MF_CHOOSE_POOL(owner, Type, name, index, number) \
  pool = owner##_has_##name && group.z == number ? name : pool;

MF_PAIR_BUFFERS(MF_FLAG)
MF_POOL_BUFFERS(MF_FLAG)

[[kernel]] void copy_blocks(
    MF_PAIR_BUFFERS(MF_PARAMETER)
    MF_POOL_BUFFERS(MF_PARAMETER)
    const constant blocks::Args& args [[buffer(blocks::kBuffers)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint3 position [[thread_position_in_threadgroup]]) {
  blocks::Pairs buffers;
  MF_PAIR_BUFFERS(MF_COLLECT)
  device uint8_t* pool = nullptr;
  MF_POOL_BUFFERS(MF_CHOOSE_POOL)
  blocks::copy_thread(buffers, pool, args, group, position.x);
}

#define MF_GATHER_BUFFERS(X)                                                             \
  X(dense, const device uint8_t, table, blocks::kTable, table)                           \
  X(dense, const device uint8_t, lengths, blocks::kLengths, lengths)                     \
  X(dense, const device uint8_t, shifts, blocks::kShifts, shifts)                        \
  X(dense, const device Bits, rows, blocks::kRows, pool.rows)                            \
  X(dense, const device Bits, scales, blocks::kScales, pool.scales)                      \
  X(dense, const device Bits, biases, blocks::kBiases, pool.biases)                      \
  X(dense, const device uint8_t, recent_table, blocks::kRecentTable, recent_table)       \
  X(dense, const device uint8_t, recent_lengths, blocks::kRecentLengths, recent_lengths) \
  X(dense, const device uint8_t, recent_starts, blocks::kRecentStarts, recent_starts)    \
  X(dense, const device Bits, recent_rows, blocks::kRecentRows, recent_rows)             \
  X(dense, device Bits, dense, blocks::kDense, dense)

MF_GATHER_BUFFERS(MF_FLAG)

template <typename T, typename Bits>
[[kernel]] void gather_kernel(
    MF_GATHER_BUFFERS(MF_PARAMETER)
    const constant blocks::GatherArgs& args [[buffer(blocks::kGatherBuffers)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint3 position [[thread_position_in_threadgroup]]) {
  blocks::GatherBuffers<T> buffers;
  MF_GATHER_BUFFERS(MF_COLLECT)
  const blocks::GatherOptions options = {constant_0, constant_1};
  blocks::gather_thread<T>(buffers, args, options, group, position.x);
}

MF_ENTRIES("gather", gather_kernel)
// clang-format on
