// The Metal entry point of copy_blocks. It only collects what the shared body takes.
#include "kernels/blocks/gpu.h"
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
// clang-format on
