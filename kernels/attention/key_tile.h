// One tile of keys against a task's columns, on Metal and CUDA.
//
// It computes the transposes, S' = K Q' and O' = V' P', so that the few queries of a decoding step
// are the columns. For S' each SIMD group takes a quarter of the keys, and for O' a quarter of the
// features. So each element of K and V goes from its pool to the registers of one lane, and only Q
// and the weights P pass through threadgroup memory.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/attention/tasks.h"
#include "kernels/paged/gpu_read.h"

namespace mlx_fused {
namespace attention {

// The sizes that follow from a kernel's shape.
template <typename Element, uint32_t kFeaturesPerLane, uint32_t kColumnCount>
struct Shape {
  typedef Element T;
  enum : uint32_t {
    kFeatures = kFeaturesPerLane,
    kColumns = kColumnCount,
    kFragments = (kColumns + 7) / 8,
    // It multiplies without fragments. All four parts of a row then have the same two columns.
    kIsDirect = kColumns == uint32_t(kDirectColumns),
    kRunLength = kFeatures < T::kWidth ? kFeatures : T::kWidth,  // Of V.
    // A lane reads V in pieces of eight keys, and holds as many at once as fill 32 registers.
    kPieces = 2 * kFeatures / kRunLength,
    kHeldPieces = kFeatures < T::kWidth ? 2 : 1,
    // On CUDA, the narrowest shapes have the registers to fetch V together with K.
    kHasRoomForBoth = kFragments == 1 && kFeatures < T::kWidth && kMaxRegisters > 128,
    // The widest wait for arithmetic, and mostly find K and V in a cache.
    kIsWide = kFragments == 8,
    // Both have the registers to fetch K a tile ahead.
    kFetchesAhead = kHasRoomForBoth || kIsWide,
    kTakesQv = kFeatures >= uint32_t(kFewestFeaturesWithQv),
  };
};

// A thread's place in its threadgroup.
struct Lane {
  uint32_t tid;
  uint32_t simdgroup;
  LaneCoord coord;
  uint32_t first_column;  // Of its two in a fragment.
  bool writes;            // Of the parts that have the same columns, only one does.
};

// The threadgroup's memory.
template <typename T>
struct Workspace {
  MF_SHARED uint4* weights;   // Two operands, each for 32 keys.
  MF_SHARED float* exchange;  // For each column, a float from each SIMD group.
  MF_SHARED Range* seen;      // The keys that each column sees.
  MF_SHARED uint32_t* votes;  // From each SIMD group.
  MF_SHARED uint4* queries;   // An operand for every 32 features.
  MF_SHARED uint4* qv;        // The same.
  RowReader<T> keys;
  RowReader<T> values;
};

// The workspace in which qv and V stand for the queries and K. The rows will be read once more.
template <typename T>
MF_FUNC Workspace<T> for_qv(Workspace<T> w) {
  w.queries = w.qv;
  w.keys = w.values;
  w.keys.streams = false;
  return w;
}

template <typename T>
MF_FUNC uint32_t operands_of(Workspace<T> w) {
  return query_operands(w.keys.size, w.keys.bits, sizeof(typename T::Bits));
}

// What a lane keeps from tile to tile, for its two columns of each fragment. All lanes of a column
// have the same running maximum, and each has the total of its own keys.
template <typename S>
struct State {
  Pair running_max[S::kFragments];
  Pair total[S::kFragments];
  Pair sums[S::kFeatures][S::kFragments];
};

// For a lane's two keys.
template <typename S>
struct Scores {
  Pair of[2][S::kFragments];
};

// What a lane has fetched of its two keys, and of V.
template <typename S>
struct Keys {
  AlongRow<typename S::T> of[2];
};

template <typename S>
struct ValuePieces {
  AcrossRows<typename S::T, S::kRunLength> of[S::kHeldPieces];
};

MF_FUNC uint32_t first_key_of(Lane lane) { return 16 * lane.simdgroup + 2 * lane.coord.row; }

MF_FUNC uint32_t column_in_task(Lane lane, uint32_t frag, uint32_t e) {
  return 8 * frag + lane.first_column + e;
}

// The first feature of V in one of a lane's runs.
template <typename S>
MF_FUNC uint32_t feature_of(const MF_CONSTANT Args& a, Lane lane, uint32_t run) {
  return a.partition.first_feature + 8 * S::kFeatures * lane.simdgroup +
      (8 * run + lane.coord.row) * S::kRunLength;
}

// Operand `index` of several that lie in a row.
template <typename S>
MF_FUNC Operand operand_at(MF_SHARED uint4* memory, const MF_CONSTANT Args& a, uint32_t index) {
  const Operand first = {memory, S::kColumns == 8 ? a.partition.columns : uint32_t(S::kColumns)};
  return columns_from<typename S::T>(first, index * first.columns);
}

// Adds the products of two rows with the columns of fragment `t`.
template <typename S>
MF_FUNC void multiply_rows(
    MF_THREAD Pair& top,
    MF_THREAD Pair& bottom,
    Left<typename S::T> top_left,
    Left<typename S::T> bottom_left,
    Operand right,
    uint32_t t,
    Lane lane) {
  typedef typename S::T T;
  if (S::kIsDirect) {
    multiply_own_runs<T>(top, bottom, top_left, bottom_left, right, lane.coord);
  } else {
    multiply_add<T>(top, bottom, top_left, bottom_left, columns_from<T>(right, 8 * t), lane.coord);
  }
}

// `row` is where the offsets of the lane's two keys are.
template <typename S>
MF_FUNC void fetch_keys(
    MF_THREAD Keys<S>& keys,
    Workspace<typename S::T> w,
    const MF_CONSTANT PoolArgs& pool,
    Lane lane,
    uint32_t row,
    uint32_t first) {
  fetch_along(keys.of[0], w.keys, pool, row, first, lane.coord);
  fetch_along(keys.of[1], w.keys, pool, row + 1, first, lane.coord);
}

// Adds the products to `scores`. The keys' first features have been fetched.
template <typename S>
MF_FUNC void multiply_keys(
    MF_THREAD Scores<S>& scores,
    MF_THREAD Keys<S>& keys,
    Workspace<typename S::T> w,
    const MF_CONSTANT Args& a,
    const MF_CONSTANT PoolArgs& pool,
    Lane lane,
    uint32_t row) {
  typedef typename S::T T;
  MF_NO_UNROLL
  for (uint32_t first = 0;;) {
    MF_UNROLL
    for (uint32_t r = 0; r < AlongRow<T>::kRuns; ++r) {
      // There is an even number of operands, so two products go without a branch between them.
      if (r < 2 || first / 32 + r / 2 * 2 < operands_of(w)) {
        const Operand queries = operand_at<S>(w.queries, a, first / 32 + r);
        const Left<T> top = run_from(keys.of[0], w.keys.bits, r);
        const Left<T> bottom = run_from(keys.of[1], w.keys.bits, r);
        MF_UNROLL
        for (uint32_t t = 0; t < S::kFragments; ++t) {
          multiply_rows<S>(scores.of[0][t], scores.of[1][t], top, bottom, queries, t, lane);
        }
      }
    }
    first += AlongRow<T>::kFeatures;
    if (first >= w.keys.size) {
      return;
    }
    fetch_keys<S>(keys, w, pool, lane, row, first);
  }
}

// Completes, scales and caps the products.
template <typename S>
MF_FUNC void scale_scores(MF_THREAD Scores<S>& scores, const MF_CONSTANT Args& a, Options options) {
  MF_UNROLL
  for (uint32_t k = 0; k < 2; ++k) {
    if (S::kIsDirect) {
      MF_UNROLL
      for (uint32_t e = 0; e < 2; ++e) {
        scores.of[k][0].at[e] = sum_over_parts(scores.of[k][0].at[e]);
      }
    }
    if (options.capped) {
      MF_UNROLL
      for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
        MF_THREAD float& score = scores.of[k][i / 2].at[i % 2];
        score = Scalar::tanh(score * a.scale);
      }
    }
    MF_UNROLL
    for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
      scores.of[k][i / 2].at[i % 2] *= options.capped ? a.cap : a.scale;
    }
  }
}

// Hides a lane's keys of the tile at `first_key` from the columns that do not see them, and from
// all columns if they have no row.
template <typename S>
MF_FUNC void hide_unseen(
    MF_THREAD Scores<S>& scores,
    Workspace<typename S::T> w,
    Lane lane,
    uint32_t first_key,
    const MF_THREAD bool* is_held) {
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const Range seen = w.seen[column_in_task(lane, i / 2, i % 2)];
    MF_UNROLL
    for (uint32_t k = 0; k < 2; ++k) {
      const uint32_t key = is_held[k] ? first_key + first_key_of(lane) + k : kNowhere;
      MF_THREAD float& score = scores.of[k][i / 2].at[i % 2];
      score = key >= seen.begin && key < seen.end ? score : hidden_score();
    }
  }
}

// The running maximum is raised only when a score would get a weight above 2^6. That is rare, so
// most tiles need neither a maximum over the threadgroup nor a rescaling of the sums.
MF_FUNC bool passes(float score, float running_max) { return score - running_max > 6.0f; }

// Whether any column's running maximum has to be raised. It has a barrier.
template <typename S>
MF_FUNC bool vote_on_rescaling(
    const MF_THREAD State<S>& state,
    const MF_THREAD Scores<S>& scores,
    Workspace<typename S::T> w,
    Lane lane) {
  bool passed = false;
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const float score = Scalar::max(scores.of[0][i / 2].at[i % 2], scores.of[1][i / 2].at[i % 2]);
    passed = passes(score, state.running_max[i / 2].at[i % 2]) || passed;
  }
  passed = any_in_simdgroup(passed);
  if (lane.tid % kSimdWidth == 0) {
    w.votes[lane.simdgroup] = passed;
  }
  synchronize_threadgroup();
  return (w.votes[0] | w.votes[1] | w.votes[2] | w.votes[3]) != 0;
}

// The floats that the SIMD groups have for one of a lane's columns.
template <typename T>
MF_FUNC MF_SHARED float* exchange_for(Workspace<T> w, Lane lane, uint32_t i) {
  return w.exchange + kSimdgroups * column_in_task(lane, i / 2, i % 2);
}

// Every thread has to call it.
template <typename S>
MF_FUNC void rescale_to_new_max(
    MF_THREAD State<S>& state,
    const MF_THREAD Scores<S>& scores,
    Workspace<typename S::T> w,
    Lane lane) {
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const float highest =
        max_over_rows(Scalar::max(scores.of[0][i / 2].at[i % 2], scores.of[1][i / 2].at[i % 2]));
    if (lane.coord.row == 0 && lane.writes) {
      exchange_for(w, lane, i)[lane.simdgroup] = highest;
    }
  }
  synchronize_threadgroup();
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const MF_SHARED float* all = exchange_for(w, lane, i);
    const float highest = Scalar::max(Scalar::max(all[0], all[1]), Scalar::max(all[2], all[3]));
    MF_THREAD float& running_max = state.running_max[i / 2].at[i % 2];
    const bool raised = passes(highest, running_max);
    const float rescale = raised ? Scalar::exp2(running_max - highest) : 1.0f;
    running_max = raised ? highest : running_max;
    state.total[i / 2].at[i % 2] *= rescale;
    MF_UNROLL
    for (uint32_t f = 0; f < S::kFeatures; ++f) {
      state.sums[f][i / 2].at[i % 2] *= rescale;
    }
  }
}

// The 16 keys of SIMD group g become run g of the two operands.
template <typename S>
MF_FUNC void store_weights(
    MF_THREAD State<S>& state,
    const MF_THREAD Scores<S>& scores,
    Workspace<typename S::T> w,
    const MF_CONSTANT Args& a,
    Lane lane) {
  typedef typename S::T T;
  const Operand operand = operand_at<S>(w.weights, a, lane.coord.row / 4);
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const float running_max = state.running_max[i / 2].at[i % 2];
    const float weights[2] = {
        Scalar::exp2(scores.of[0][i / 2].at[i % 2] - running_max),
        Scalar::exp2(scores.of[1][i / 2].at[i % 2] - running_max)};
    state.total[i / 2].at[i % 2] += weights[0] + weights[1];
    const Run<T, 2> run = run_of<T, 2>(weights);
    const uint32_t column = column_in_task(lane, 0, i % 2);
    MF_SHARED uint32_t* to =
        (MF_SHARED uint32_t*)run_in<T>(columns_from<T>(operand, i / 2 * 8), column, lane.simdgroup);
    MF_UNROLL
    for (uint32_t word = 0; word < Run<T, 2>::kWords; ++word) {
      if (column < operand.columns && lane.writes) {
        to[lane.coord.row % 4 * Run<T, 2>::kWords + word] = run.words[word];
      }
    }
  }
}

// A lane has 16 keys. Each of its runs of features is two pieces, one for each operand of weights.
template <typename S>
MF_FUNC void fetch_values(
    MF_THREAD ValuePieces<S>& pieces,
    Workspace<typename S::T> w,
    const MF_CONSTANT Args& a,
    Lane lane,
    uint32_t first) {
  MF_UNROLL
  for (uint32_t p = first; p < first + S::kHeldPieces; ++p) {
    fetch_across(
        pieces.of[p - first], w.values, a.v_pool, p % 2, feature_of<S>(a, lane, p / 2), lane.coord);
  }
}

// The first pieces have been fetched.
template <typename S>
MF_FUNC void add_values(
    MF_THREAD State<S>& state,
    MF_THREAD ValuePieces<S>& pieces,
    Workspace<typename S::T> w,
    const MF_CONSTANT Args& a,
    Lane lane) {
  typedef typename S::T T;
  MF_UNROLL
  for (uint32_t p = 0; p < S::kPieces; ++p) {
    if (p > 0 && p % S::kHeldPieces == 0) {
      fetch_values<S>(pieces, w, a, lane, p);
    }
    Left<T> runs[S::kRunLength];
    runs_from(
        runs, pieces.of[p % S::kHeldPieces], w.values.bits, feature_of<S>(a, lane, p / 2),
        lane.coord);
    const Operand weights = operand_at<S>(w.weights, a, p % 2);
    MF_UNROLL
    for (uint32_t t = 0; t < S::kFragments; ++t) {
      MF_UNROLL
      for (uint32_t i = 0; i < S::kRunLength; i += 2) {
        const uint32_t f = p / 2 * S::kRunLength + i;
        multiply_rows<S>(
            state.sums[f][t], state.sums[f + 1][t], runs[i], runs[i + 1], weights, t, lane);
      }
    }
  }
}

}  // namespace attention
}  // namespace mlx_fused
