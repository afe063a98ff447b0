// Matrix products that the 32 lanes of a SIMD group make together.
//
// A fragment is 8 by 8. Metal's simdgroup_matrix and CUDA's mma.sync both give a lane two adjacent
// elements of one row, and differ in which lane has which. Only this file knows that.
#pragma once

#include "kernels/common/gpu/run.h"

namespace mlx_fused {

// A lane's two elements of a fragment.
struct Pair {
  float at[2];
};

// Where they lie: in columns 2 * part and 2 * part + 1 of this row.
struct LaneCoord {
  uint32_t row;
  uint32_t part;
};

#if defined(__METAL_VERSION__)
// The bits of a lane's number that change its row and not its columns.
enum : uint16_t { kRowBit0 = 2, kRowBit1 = 4, kRowBit2 = 16 };

MF_FUNC LaneCoord coord_of(uint32_t lane) {
  const LaneCoord coord = {lane / 16 * 4 + lane / 2 % 4, lane / 8 % 2 * 2 + lane % 2};
  return coord;
}

MF_FUNC uint16_t lane_at(LaneCoord coord) {
  return uint16_t(coord.row / 4 * 16 + coord.row % 4 * 2 + coord.part / 2 * 8 + coord.part % 2);
}
#else
enum : uint16_t { kRowBit0 = 4, kRowBit1 = 8, kRowBit2 = 16 };

MF_FUNC LaneCoord coord_of(uint32_t lane) { return {lane / 4, lane % 4}; }
MF_FUNC uint16_t lane_at(LaneCoord coord) { return uint16_t(4 * coord.row + coord.part); }
#endif

MF_FUNC float max_over_rows(float x) {
  x = Scalar::max(x, from_lane_xor(x, kRowBit0));
  x = Scalar::max(x, from_lane_xor(x, kRowBit1));
  return Scalar::max(x, from_lane_xor(x, kRowBit2));
}

MF_FUNC float sum_over_rows(float x) {
  x += from_lane_xor(x, kRowBit0);
  x += from_lane_xor(x, kRowBit1);
  return x + from_lane_xor(x, kRowBit2);
}

// The right operand of a product, in threadgroup memory. Each column is four runs of eight
// elements. It may store only `columns` of a fragment's eight, a power of two, and then repeats
// them.
struct Operand {
  MF_SHARED uint4* chunks;
  uint32_t columns;
};

// The runs of a column are permuted, so that the lanes that write them use different banks.
template <typename T>
MF_FUNC MF_SHARED uint4* run_in(Operand operand, uint32_t column, uint32_t part) {
  column &= operand.columns - 1;
  return operand.chunks + (4 * column + (part ^ column / 2 % 4)) * (8 / T::kWidth);
}

// The operand that begins `first` columns later.
template <typename T>
MF_FUNC Operand columns_from(Operand operand, uint32_t first) {
  operand.chunks += 4 * first * (8 / T::kWidth);
  return operand;
}

// multiply_add adds a 16 by 32 matrix times the first eight columns of `right` to two fragments.
// The lane at a coordinate gives run `part` of the left matrix's row for each fragment. Every lane
// has to call it.

#if defined(__METAL_VERSION__)

MF_FUNC metal::simdgroup_float8x8 tile_of(float first, float second) {
  metal::simdgroup_float8x8 frag;
  frag.thread_elements()[0] = first;
  frag.thread_elements()[1] = second;
  return frag;
}

// A sum may take its terms in any order, so product i takes elements 2i and 2i + 1 of every run.
template <typename T>
MF_FUNC void multiply_add(
    MF_THREAD Pair& top,
    MF_THREAD Pair& bottom,
    Run<T, 8> top_left,
    Run<T, 8> bottom_left,
    Operand right,
    LaneCoord coord) {
  const Run<T, 8> first = read_chunks<T, 8>(run_in<T>(right, 2 * coord.part, coord.row / 2));
  const Run<T, 8> second = read_chunks<T, 8>(run_in<T>(right, 2 * coord.part + 1, coord.row / 2));
  // Starting from zero rounds a long float32 sum once for 32 terms.
  metal::simdgroup_float8x8 upper = tile_of(0.0f, 0.0f);
  metal::simdgroup_float8x8 lower = upper;
  MF_UNROLL
  for (uint32_t i = 0; i < 8; i += 2) {
    metal::simdgroup_float8x8 b = tile_of(
        coord.row % 2 ? element(first, i + 1) : element(first, i),
        coord.row % 2 ? element(second, i + 1) : element(second, i));
    metal::simdgroup_float8x8 a = tile_of(element(top_left, i), element(top_left, i + 1));
    metal::simdgroup_multiply_accumulate(upper, a, b, upper);
    a = tile_of(element(bottom_left, i), element(bottom_left, i + 1));
    metal::simdgroup_multiply_accumulate(lower, a, b, lower);
  }
  top.at[0] += upper.thread_elements()[0];
  top.at[1] += upper.thread_elements()[1];
  bottom.at[0] += lower.thread_elements()[0];
  bottom.at[1] += lower.thread_elements()[1];
}

#else

// A lane multiplies its runs with the columns of the lane at `coord.part ^ other`, and hands it the
// sums.
template <typename T>
MF_FUNC void multiply_for_other(
    Pair& top,
    Pair& bottom,
    Run<T, 8> top_left,
    Run<T, 8> bottom_left,
    Operand right,
    LaneCoord coord,
    uint16_t other) {
  MF_UNROLL
  for (uint32_t e = 0; e < 2; ++e) {
    const auto column =
        read_chunks<T, 8>(run_in<T>(right, 2 * (coord.part ^ other) + e, coord.part));
    float upper = 0.0f;
    float lower = 0.0f;
    MF_UNROLL
    for (uint32_t i = 0; i < 8; ++i) {
      upper = Scalar::fma(element(top_left, i), element(column, i), upper);
      lower = Scalar::fma(element(bottom_left, i), element(column, i), lower);
    }
    top.at[e] += from_lane_xor(upper, other);
    bottom.at[e] += from_lane_xor(lower, other);
  }
}

MF_FUNC void add_to(Pair& sum, Pair term) {
  sum.at[0] += term.at[0];
  sum.at[1] += term.at[1];
}

// For float32, and for GPUs without mma. Each lane of a row gets the sums of the four runs in
// another order. It adds them two by two, so that a column has the same bits in any lane.
template <typename T>
MF_FUNC void multiply_add(
    Pair& top,
    Pair& bottom,
    Run<T, 8> top_left,
    Run<T, 8> bottom_left,
    Operand right,
    LaneCoord coord) {
  Pair of_four[2] = {};
  MF_NO_UNROLL
  for (uint16_t first = 0; first < 4; first += 2) {
    Pair of_two[2] = {};
    MF_NO_UNROLL
    for (uint16_t other = first; other < first + 2; ++other) {
      multiply_for_other<T>(of_two[0], of_two[1], top_left, bottom_left, right, coord, other);
    }
    add_to(of_four[0], of_two[0]);
    add_to(of_four[1], of_two[1]);
  }
  add_to(top, of_four[0]);
  add_to(bottom, of_four[1]);
}

#if __CUDA_ARCH__ >= 800
#define MF_MULTIPLY_ADD(T, type)                                                              \
  template <>                                                                                 \
  MF_FUNC void multiply_add<T>(                                                               \
      Pair & top, Pair & bottom, Run<T, 8> top_left, Run<T, 8> bottom_left, Operand right,    \
      LaneCoord coord) {                                                                      \
    const auto column = read_chunks<T, 8>(run_in<T>(right, coord.row, coord.part));           \
    MF_UNROLL                                                                                 \
    for (uint32_t w = 0; w < 4; w += 2) {                                                     \
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
                   ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"               \
                   : "+f"(top.at[0]), "+f"(top.at[1]), "+f"(bottom.at[0]), "+f"(bottom.at[1]) \
                   : "r"(top_left.words[w]), "r"(bottom_left.words[w]),                       \
                     "r"(top_left.words[w + 1]), "r"(bottom_left.words[w + 1]),               \
                     "r"(column.words[w]), "r"(column.words[w + 1]));                         \
    }                                                                                         \
  }
MF_MULTIPLY_ADD(Float16, "f16")
MF_MULTIPLY_ADD(BFloat16, "bf16")
#endif

#endif

}  // namespace mlx_fused
