// Kernels for test_arguments.py.
#include <metal_stdlib>

using namespace metal;

constant uint bound [[function_constant(0)]];
constant bool has_memory [[function_constant(1)]];
constant uint high_bits = bound >> 16;
constant bool has_bias = (high_bits >> 7 & 1) != 0;

[[kernel]] void positions(
    device uint4* out [[buffer(0)]],
    uint3 place [[thread_position_in_grid]],
    uint3 size [[threads_per_grid]],
    uint3 group [[threadgroup_position_in_grid]],
    uint3 groups [[threadgroups_per_grid]],
    uint3 inner [[thread_position_in_threadgroup]],
    uint3 threads [[threads_per_threadgroup]],
    uint index [[thread_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simdgroups [[simdgroups_per_threadgroup]]) {
  out += 3 * ((place.z * size.y + place.y) * size.x + place.x);
  out[0] = uint4{group.x, group.y, group.z, groups.x * groups.y * groups.z};
  out[1] = uint4{inner.x, inner.y, inner.z, threads.x * threads.y * threads.z};
  out[2] = uint4{index, lane, simdgroup, simdgroups};
}

[[kernel]] void plane(device uint2* out [[buffer(0)]], uint2 place [[thread_position_in_grid]]) {
  out[4 * place.y + place.x] = place;
}

[[kernel]] void optional(
    device float* out [[buffer(0)]],
    const constant float& bias [[buffer(1), function_constant(has_bias)]],
    threadgroup float* memory [[threadgroup(0), function_constant(has_memory)]]) {
  out[0] = has_bias ? bias : 0.0f;
  out[1] = has_memory ? memory[3] : 0.0f;
}

[[kernel]] void unguarded(
    device float* out [[buffer(0)]],
    const device float* bias [[buffer(1), function_constant(has_bias)]]) {
  out[0] = bias[0];
}

[[kernel]] void read_memory(
    device float* out [[buffer(0)]],
    const constant uint& index [[buffer(1)]],
    threadgroup float* memory [[threadgroup(0)]]) {
  threadgroup float declared[8];
  out[0] = memory[index] + declared[0];
}

[[kernel, max_total_threads_per_threadgroup(2 * 32)]] void numbered_in_order(
    device uint* first, const constant uint& zeroth [[buffer(0)]], const constant uint& second) {
  *first = 10 * zeroth + second;
}
