// Kernels for test_faults.py. Each is right unless `faulty` is set.
#include <metal_stdlib>

using namespace metal;

constant bool faulty [[function_constant(0)]];

// Shaders reach barriers and shuffles through wrappers, so all their calls are on one line.
METAL_FUNC void synchronize() { threadgroup_barrier(mem_flags::mem_threadgroup); }
METAL_FUNC float neighbour(float x) { return simd_shuffle_xor(x, 1); }

#define UNUSED __attribute__((unused))
#define KERNEL(name)                                                           \
  [[kernel]] void name(                                                        \
      const device float* in, device float* out, UNUSED device float* scratch, \
      UNUSED threadgroup float* shared, uint i [[thread_position_in_threadgroup]])

// An optimiser merges the two calls.
KERNEL(barriers_in_two_branches) {
  if (faulty && i < 32) {
    synchronize();
  } else {
    synchronize();
  }
  out[i] = in[i];
}

KERNEL(barrier_in_different_turns) {
  for (uint turn = 0; turn < 2; ++turn) {
    if (turn == (faulty ? i / 32 : 0)) {
      synchronize();
    }
  }
  out[i] = in[i];
}

KERNEL(return_before_barrier) {
  out[i] = in[i];
  if (faulty && i == 40) {
    return;
  }
  synchronize();
}

KERNEL(flagless_barrier_in_a_branch) {
  if (!faulty || i < 32) {
    threadgroup_barrier(mem_flags::mem_none);
  }
  out[i] = in[i];
}

// An optimiser copies the barrier into both branches, and the loop's length differs by thread.
KERNEL(barrier_between_branches) {
  float x = in[i];
  for (uint turn = 0; turn < i % 3; ++turn) {
    x += in[turn] - in[turn];
  }
  if (i % 2) {
    scratch[i] = x;
  }
  if (!faulty || i % 2) {
    synchronize();
  }
  out[i] = i % 2 ? scratch[i] : x;
}

KERNEL(shuffle_in_a_branch) { out[i] = faulty && i == 63 ? in[62] : neighbour(in[i]); }

KERNEL(shuffles_in_two_branches) {
  if (faulty && i % 32 < 16) {
    out[i] = neighbour(in[i]);
  } else {
    out[i] = neighbour(in[i]);
  }
}

KERNEL(shuffle_in_different_turns) {
  uint turn = 0;
  do {
    if (turn == (faulty ? i / 2 % 2 : 1)) {
      out[i] = neighbour(in[i]);
    }
  } while (++turn < 2);
}

KERNEL(shuffle_by_varying_mask) { out[i] = simd_shuffle_xor(in[i], faulty ? i % 2 : 1); }

KERNEL(shuffle_from_no_lane) { out[i] = simd_shuffle(in[i], (faulty ? i : i % 32) ^ 1); }

KERNEL(product_in_a_branch) {
  simdgroup_float8x8 tile(1.0f);
  if (i < (faulty ? 16 : 32)) {
    simdgroup_multiply(tile, tile, tile);
  }
  out[i] = in[i];
}

template <uint kWriter>
KERNEL(read_after_write) {
  if (i == kWriter) {
    shared[0] = in[0];
  }
  if (!faulty) {
    synchronize();
  }
  out[i] = shared[0];
}

template <uint kWriter>
KERNEL(write_after_read) {
  if (i == kWriter) {
    shared[0] = in[0];
  }
  synchronize();
  out[i] = shared[0];
  if (!faulty) {
    synchronize();
  }
  if (i == kWriter) {
    shared[0] = in[1];
  }
}

// clang-format off
#define INSTANCE(name, ...) \
  template [[host_name(name)]] [[kernel]] decltype(__VA_ARGS__) __VA_ARGS__;

INSTANCE("first_writes_late", read_after_write<0>)
INSTANCE("last_writes_late", read_after_write<63>)
INSTANCE("first_overwrites_early", write_after_read<0>)
INSTANCE("last_overwrites_early", write_after_read<63>)
// clang-format on

KERNEL(barrier_without_its_flag) {
  shared[i] = in[i];
  threadgroup_barrier(faulty ? mem_flags::mem_device : mem_flags::mem_threadgroup);
  out[i] = shared[63 - i];
}

KERNEL(lanes_without_a_barrier) {
  shared[i] = in[i];
  if (!faulty) {
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
  out[i] = shared[i ^ 1];
}

// The faulty map is that of CUDA's mma.
KERNEL(square_of_a_tile) {
  const uint lane = i % 32;
  const uint row = faulty ? lane / 4 : lane / 16 * 4 + lane / 2 % 4;
  const uint column = faulty ? lane % 4 * 2 : lane / 8 % 2 * 4 + lane % 2 * 2;
  simdgroup_float8x8 tile;
  tile.thread_elements()[0] = in[8 * row + column];
  tile.thread_elements()[1] = in[8 * row + column + 1];
  simdgroup_multiply(tile, tile, tile);
  out[8 * row + column + i / 32] = tile.thread_elements()[i / 32];
}

KERNEL(unwritten_scratch) {
  if (!faulty || i > 0) {
    scratch[i] = 0.0f;
  }
  out[i] = in[i] + scratch[i];
}

KERNEL(unwritten_threadgroup_variable) {
  threadgroup float zeros[64];
  if (!faulty || i > 0) {
    zeros[i] = 0.0f;
  }
  out[i] = in[i] + zeros[i];
}

KERNEL(unwritten_accumulator) {
  simdgroup_float8x8 sums;
  if (!faulty) {
    sums = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
  out[i] = in[i] + sums.thread_elements()[0];
}

[[kernel]] void pass_to_partner(
    device float* out,
    const constant uint& writer,
    uint group [[threadgroup_position_in_grid]],
    uint i [[thread_position_in_threadgroup]]) {
  threadgroup float cell;
  if (i == writer) {
    cell = 1.0f;
  }
  if (!faulty) {
    synchronize();
  }
  if (i != writer) {
    out[group] = cell;
  }
}

[[kernel]] void pass_to_other_threadgroups(
    device float* out, const constant uint& writer, uint group [[threadgroup_position_in_grid]]) {
  out[group] = faulty && group != writer ? out[writer] : 1.0f;
}

[[kernel]] void share_a_slot(device float* out, uint i [[thread_position_in_grid]]) {
  out[0] = float(i);
}
