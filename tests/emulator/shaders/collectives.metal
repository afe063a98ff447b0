// Kernels for test_collectives.py.
#include <metal_stdlib>

using namespace metal;

template <typename T>
[[kernel]] void collectives(const device T* in, device T* out, uint i [[thread_position_in_grid]]) {
  const T x = in[i];
  const T results[] = {
      simd_shuffle(x, 5 * i % 32),
      simd_shuffle_xor(vec<T, 2>(0, x), 9).y,
      simd_shuffle_down(x, 3),
      simd_shuffle_up(x, 3),
      simd_shuffle_and_fill_up(x, T(-x), 3),
      simd_broadcast(x, 7),
      simd_broadcast_first(x),
      simd_sum(x),
      simd_max(x),
      simd_min(x),
      simd_prefix_inclusive_sum(x),
      simd_prefix_exclusive_sum(x),
      T(simd_any(x > 20)),
      T(simd_all(x > -20)),
  };
  for (uint n = 0; n < 14; ++n) {
    out[14 * i + n] = results[n];
  }
}

template [[host_name("float32")]] [[kernel]] decltype(collectives<float>) collectives<float>;
template [[host_name("float16")]] [[kernel]] decltype(collectives<half>) collectives<half>;
template [[host_name("int32")]] [[kernel]] decltype(collectives<int>) collectives<int>;

// `in` is [16, 24]. The result is stored as it is, and then transposed through threadgroup memory.
[[kernel]] void tiles(const device half* in, device float* out) {
  threadgroup float turned[64];
  simdgroup_half8x8 a, b;
  simdgroup_load(a, in, 24, ulong2(16, 8));
  simdgroup_load(b, in, 24, ulong2(3, 1), true);
  simdgroup_float8x8 sums(2.0f);
  simdgroup_multiply_accumulate(sums, a, b, sums);
  simdgroup_store(sums, out);
  simdgroup_store(sums, turned, 8, 0, true);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_load(sums, turned);
  simdgroup_store(sums, out, 8, ulong2(0, 8));
}

[[kernel]] void tile_from_many_places(const device float* in, uint i [[thread_position_in_grid]]) {
  simdgroup_float8x8 tile;
  simdgroup_load(tile, in + i);
}
