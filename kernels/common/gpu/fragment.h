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
// The bits of a lane's number that change its row, and those that change its part.
enum : uint16_t { kRowBit0 = 2, kRowBit1 = 4, kRowBit2 = 16, kPartBit0 = 1, kPartBit1 = 8 };

// What the left matrix of a product holds. Apple's GPUs multiply it as floats.
template <typename T>
struct LeftElement {
  typedef Float32 Type;
};

MF_FUNC LaneCoord coord_of(uint32_t lane) {
  const LaneCoord coord = {lane / 16 * 4 + lane / 2 % 4, lane / 8 % 2 * 2 + lane % 2};
  return coord;
}

// The x of this lane's part in each of its four rows: the first four, or the last. A shuffle whose
// source varies among neighbouring lanes is slow here, unless it is an XOR.
MF_FUNC void from_four_rows(MF_THREAD float* to, float x, LaneCoord coord) {
  const float other = from_lane_xor(x, kRowBit0);
  MF_UNROLL
  for (uint32_t i = 0; i < 2; ++i) {
    const float first = coord.row % 2 == i ? x : other;
    const float second = from_lane_xor(first, kRowBit1);
    to[i] = coord.row % 4 < 2 ? first : second;
    to[2 + i] = coord.row % 4 < 2 ? second : first;
  }
}
#else
enum : uint16_t { kRowBit0 = 4, kRowBit1 = 8, kRowBit2 = 16, kPartBit0 = 1, kPartBit1 = 2 };

template <typename T>
struct LeftElement {
  typedef T Type;
};

MF_FUNC LaneCoord coord_of(uint32_t lane) { return {lane / 4, lane % 4}; }

MF_FUNC void from_four_rows(float* to, float x, LaneCoord coord) {
  MF_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    to[i] = from_lane(x, uint16_t(4 * (coord.row / 4 * 4 + i) + coord.part));
  }
}
#endif

// A lane's eight elements of one row of the left matrix.
template <typename T>
using Left = Run<typename LeftElement<T>::Type, 8>;

template <typename T>
MF_FUNC Left<T> left_of(const MF_THREAD float* values) {
  return run_of<typename LeftElement<T>::Type, 8>(values);
}

template <typename T>
MF_FUNC Left<T> left_of(Run<T, 8> run) {
  Left<T> left;
  MF_UNROLL
  for (uint32_t w = 0; w < Left<T>::kWords; ++w) {
    const bool is_wider = sizeof(left) > sizeof(run);
    left.words[w] = is_wider ? Scalar::as_bits(element(run, w)) : run.words[w % Run<T, 8>::kWords];
  }
  return left;
}

MF_FUNC float sum_over_parts(float x) {
  x += from_lane_xor(x, kPartBit0);
  return x + from_lane_xor(x, kPartBit1);
}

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

// A few terms that start from zero round a long sum only once, which only float32 can show.
template <typename T>
MF_FUNC float start_of_sum(float all) {
  return T::kWidth == 4 ? 0.0f : all;
}

template <typename T>
MF_FUNC void end_sum(MF_THREAD float& all, float sum) {
  all = T::kWidth == 4 ? all + sum : sum;
}

// For two columns, where a product of fragments would be three quarters idle. It adds only the
// lane's own terms, so the caller has to sum over the parts.
template <typename T>
MF_FUNC void multiply_own_runs(
    MF_THREAD Pair& top,
    MF_THREAD Pair& bottom,
    Left<T> top_left,
    Left<T> bottom_left,
    Operand right,
    LaneCoord coord) {
  MF_UNROLL
  for (uint32_t e = 0; e < 2; ++e) {
    const Run<T, 8> column = read_chunks<T, 8>(run_in<T>(right, e, coord.part));
    float upper = start_of_sum<T>(top.at[e]);
    float lower = start_of_sum<T>(bottom.at[e]);
    MF_UNROLL
    for (uint32_t i = 0; i < 8; ++i) {
      upper = Scalar::fma(element(top_left, i), element(column, i), upper);
      lower = Scalar::fma(element(bottom_left, i), element(column, i), lower);
    }
    end_sum<T>(top.at[e], upper);
    end_sum<T>(bottom.at[e], lower);
  }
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

// The first four elements of a run, or the last.
template <typename T>
MF_FUNC Run<T, 4> four_of(const MF_SHARED uint4* run, uint32_t which) {
  if (T::kWidth == 4) {
    return read_chunks<T, 4>(run + which);
  }
  const uint2 two = ((const MF_SHARED uint2*)run)[which];
  const Run<T, 4> four = {{two.x, two.y}};
  return four;
}

// A sum may take its terms in any order, so product i takes elements i and 4 + i of every run.
template <typename T>
MF_FUNC void multiply_add(
    MF_THREAD Pair& top,
    MF_THREAD Pair& bottom,
    Left<T> top_left,
    Left<T> bottom_left,
    Operand right,
    LaneCoord coord) {
  const Run<T, 4> first =
      four_of<T>(run_in<T>(right, 2 * coord.part, coord.row / 2), coord.row % 2);
  const Run<T, 4> second =
      four_of<T>(run_in<T>(right, 2 * coord.part + 1, coord.row / 2), coord.row % 2);
  metal::simdgroup_float8x8 upper = tile_of(start_of_sum<T>(top.at[0]), start_of_sum<T>(top.at[1]));
  metal::simdgroup_float8x8 lower =
      tile_of(start_of_sum<T>(bottom.at[0]), start_of_sum<T>(bottom.at[1]));
  MF_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    metal::simdgroup_float8x8 b = tile_of(element(first, i), element(second, i));
    metal::simdgroup_float8x8 a = tile_of(element(top_left, i), element(top_left, 4 + i));
    metal::simdgroup_multiply_accumulate(upper, a, b, upper);
    a = tile_of(element(bottom_left, i), element(bottom_left, 4 + i));
    metal::simdgroup_multiply_accumulate(lower, a, b, lower);
  }
  end_sum<T>(top.at[0], upper.thread_elements()[0]);
  end_sum<T>(top.at[1], upper.thread_elements()[1]);
  end_sum<T>(bottom.at[0], lower.thread_elements()[0]);
  end_sum<T>(bottom.at[1], lower.thread_elements()[1]);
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
