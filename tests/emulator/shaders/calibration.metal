// Instantiates kernels from the headers in MLX's wheel, and multiplies with its tiles.
#include "mlx/backend/metal/kernels/utils.h"

#include "mlx/backend/metal/kernels/sdpa_vector.h"
#include "mlx/backend/metal/kernels/softmax.h"
#include "mlx/backend/metal/kernels/steel/attn/mma.h"

// [16, 24] times [24, 32]. The sums of the rows come from MLX's shuffles.
template <typename T>
[[kernel]] void product(
    const device T* a [[buffer(0)]],
    const device T* b [[buffer(1)]],
    device float* out [[buffer(2)]],
    device float* row_sums [[buffer(3)]],
    uint lane [[thread_index_in_simdgroup]]) {
  struct Add {
    static float apply(float x, float y) { return x + y; }
  };
  const short2 place = mlx::steel::BaseMMAFrag<T, 8, 8>::get_coord(lane);
  mlx::steel::MMATile<T, 2, 3> left;
  mlx::steel::MMATile<T, 3, 4> right;
  mlx::steel::MMATile<float, 2, 4> sums;
  left.template load<T, 1, 1>(a + 24 * place.y + place.x, 24);
  right.template load<T, 1, 1>(b + 32 * place.y + place.x, 32);
  sums.clear();
  tile_matmad(sums, left, right, sums);
  sums.template store<float, 1, 1>(out + 32 * place.y + place.x, 32);

  float totals[2] = {0.0f, 0.0f};
  sums.template row_reduce<Add>(totals);
  if (place.x == 0) {
    row_sums[place.y] = totals[0];
    row_sums[place.y + 8] = totals[1];
  }
}

// Each lane numbers its elements by where MLX takes them to be.
[[kernel]] void layout(device float* out [[buffer(0)]], uint lane [[thread_index_in_simdgroup]]) {
  const short2 place = mlx::steel::BaseMMAFrag<float, 8, 8>::get_coord(lane);
  simdgroup_float8x8 tile;
  tile.thread_elements()[0] = 8 * place.y + place.x;
  tile.thread_elements()[1] = 8 * place.y + place.x + 1;
  simdgroup_store(tile, out);
}

// clang-format off
#define KERNELS(format, T)                                            \
  instantiate_kernel("product_" format, product, T)                   \
  instantiate_kernel("softmax_" format, softmax_single_row, T, float) \
  instantiate_kernel("sdpa_vector_" format, sdpa_vector, T, 64)       \
  instantiate_kernel("first_pass_" format, sdpa_vector_2pass_1, T, 64) \
  instantiate_kernel("second_pass_" format, sdpa_vector_2pass_2, T, 64)

KERNELS("float32", float)
KERNELS("float16", half)
KERNELS("bfloat16", bfloat)
// clang-format on
