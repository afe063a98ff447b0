// The body of paged_attention on Metal and CUDA. A threadgroup does one task at a time.
#pragma once

#include "kernels/attention/key_tile.h"
#include "kernels/paged/hadamard.h"

namespace mlx_fused {
namespace attention {

template <typename S>
MF_FUNC Workspace<typename S::T> find_workspace(
    MF_SHARED uint4* memory,
    const MF_THREAD Buffers<typename S::T>& b,
    const MF_CONSTANT Args& a,
    Options options,
    uint32_t kv_head) {
  const MF_CONSTANT Layout& at = a.partition.layout;
  const Workspace<typename S::T> w = {
      memory,
      (MF_SHARED float*)(memory + at.exchange),
      (MF_SHARED Range*)(memory + at.seen),
      (MF_SHARED uint32_t*)(memory + at.votes),
      memory + at.queries,
      memory + at.qv,
      {b.k_pool, (MF_SHARED int64_t*)(memory + at.k_offsets), options.k_bits,
       options.k_is_whole != 0, !S::kIsWide, options.k_size, kv_head},
      {b.v_pool, (MF_SHARED int64_t*)(memory + at.v_offsets), options.v_bits,
       options.v_is_whole != 0, !S::kIsWide, options.v_size, kv_head}};
  return w;
}

// The first feature of a column's run `i`, where each operand has four runs.
template <typename T>
MF_FUNC uint32_t query_feature(Workspace<T> w, uint32_t i) {
  const uint32_t together = AlongRow<T>::kRuns;
  const uint32_t operand = i / 4;
  return 32 * (operand - operand % together) +
      8 * run_along<T>(w.keys.bits != 0, i % 4, operand % together);
}

// The run from `feature` on of a query's transform, for keys that have one.
template <typename T>
MF_FUNC Run<T, 8> transformed_run(
    const MF_DEVICE typename T::Bits* q,
    const MF_CONSTANT QueryArgs& q_args,
    uint32_t log2_group_size,
    uint32_t feature) {
  const uint32_t runs = 1u << (log2_group_size - 3), own = feature / 8 & (runs - 1);
  q += (feature - 8 * own) * q_args.feature;
  float sums[8] = {};
  MF_NO_UNROLL
  for (uint32_t other = 0; other < runs; ++other, q += 8 * q_args.feature) {
    const Run<T, 8> run =
        q_args.is_whole ? read_whole<T, 8>(q) : read_elements<T, 8>(q, q_args.feature, 8);
    const float weight = hadamard_weight(log2_group_size, own, other);
    MF_UNROLL
    for (uint32_t i = 0; i < 8; ++i) {
      sums[i] = Scalar::fma(weight, element(run, i), sums[i]);
    }
  }
  hadamard_within<8>(sums);
  return run_of<T, 8>(sums);
}

// Puts the task's queries, and the keys that each sees, in threadgroup memory. The columns past the
// task's are zeros that see nothing.
template <typename S>
MF_FUNC void store_queries(
    Workspace<typename S::T> w,
    const MF_DEVICE typename S::T::Bits* q,
    const MF_CONSTANT QueryArgs& q_args,
    const MF_CONSTANT PoolArgs& pool,
    const MF_CONSTANT Args& a,
    const MF_THREAD Task& task,
    uint32_t tid) {
  typedef typename S::T T;
  const uint32_t lanes = kAttendThreads / S::kColumns;  // For each column.
  const uint32_t index = tid / lanes;
  const bool present = task.columns.begin + index < task.columns.end;
  const Column column = column_of(a, task, task.columns.begin + (present ? index : 0));
  if (tid % lanes == 0) {
    const Range seen = seen_by(a.batch, task.sequence, column.query);
    w.seen[index].begin = seen.begin;
    w.seen[index].end = present ? seen.end : 0;
  }
  q += query_offset(q_args, task.sequence, column);
  const uint32_t end = index < a.partition.columns ? 4 * operands_of(w) : 0;
  const uint32_t size = present ? w.keys.size : 0;
  if (w.keys.bits == 4 && pool.has_hadamard) {
    for (uint32_t i = tid % lanes; i < end; i += lanes) {
      const uint32_t feature = query_feature(w, i);
      Run<T, 8> run = {};
      if (feature < size) {
        run = transformed_run<T>(q, q_args, pool.log2_group_size, feature);
      }
      write_chunks(run_in<T>(operand_at<S>(w.queries, a, i / 4), index, i % 4), run);
    }
    return;
  }
  const uint32_t at_once = S::kFragments < 4 ? S::kFragments : 4;
  for (uint32_t first = tid % lanes; first < end; first += at_once * lanes) {
    Run<T, 8> runs[at_once] = {};
    MF_UNROLL
    for (uint32_t r = 0; r < at_once; ++r) {
      const uint32_t feature = query_feature(w, first + r * lanes);
      if (q_args.is_whole && feature < size) {
        runs[r] = read_whole<T, 8>(q + feature);
      }
    }
    MF_UNROLL
    for (uint32_t r = 0; r < at_once; ++r) {
      const uint32_t i = first + r * lanes;
      const uint32_t feature = query_feature(w, i);
      if (!q_args.is_whole && feature < size) {
        runs[r] = read_elements<T, 8>(q + feature * q_args.feature, q_args.feature, size - feature);
      }
      if (i < end) {
        write_chunks(run_in<T>(operand_at<S>(w.queries, a, i / 4), index, i % 4), runs[r]);
      }
    }
  }
}

// V's row offsets are double-buffered. This points the workspace at the half for this tile of keys.
template <typename T>
MF_FUNC Workspace<T> for_tile(Workspace<T> w, uint32_t tile) {
  w.values.offsets += tile % 2 * (w.values.bits ? 3 : 1) * kTileKeys;
  return w;
}

// Half of the threads look after a row of K each, and the others after a row of V.
template <typename T>
MF_FUNC void store_row_offsets(
    Workspace<T> w, const MF_CONSTANT Args& a, uint32_t tid, Lookup lookup) {
  const Place place = place_of(a.batch.paging, lookup);
  if (tid < kTileKeys) {
    store_row_offset(w.keys, a.k_pool, tid, place);
  } else {
    store_row_offset(w.values, a.v_pool, offset_index_across(tid - kTileKeys), place);
  }
}

// Takes all tiles of a task. V is fetched as soon as there are registers for it, and the table a
// tile ahead. The wide shapes read the table earlier still, which keeps V's loads in their place.
//
// Between a tile's two barriers, threads write its weights and the row offsets for the next tile.
template <typename S>
MF_FUNC void take_tiles(
    MF_THREAD State<S>& state,
    Workspace<typename S::T> w,
    const MF_THREAD Buffers<typename S::T>& b,
    const MF_CONSTANT Args& a,
    Options options,
    const MF_THREAD Task& task,
    Lane lane) {
  const uint32_t own = lane.tid % kTileKeys, row = first_key_of(lane);
  const bool has_qv = S::kTakesQv && options.has_qv;
  const Lookup first = look_up_key(b.indices, a, task, task.keys.begin + own);
  Lookup next = {};
  if (S::kIsWide) {
    next = look_up_key(b.indices, a, task, task.keys.begin + kTileKeys + own);
  }
  store_queries<S>(w, b.q, a.q, a.k_pool, a, task, lane.tid);
  if (has_qv) {
    store_queries<S>(for_qv(w), b.qv, a.qv, a.v_pool, a, task, lane.tid);
  }
  store_row_offsets(w, a, lane.tid, first);
  synchronize_threadgroup();
  Keys<S> keys = {};
  if (S::kFetchesAhead && task.keys.begin < task.keys.end) {  // The pool may be empty otherwise.
    fetch_keys<S>(keys, w, a.k_pool, lane, row, 0);
  }
  const Range seen_by_all = {
      w.seen[task.columns.end - task.columns.begin - 1].begin, w.seen[0].end};

  for (uint32_t tile = 0, key = task.keys.begin; key < task.keys.end; ++tile, key += kTileKeys) {
    ValuePieces<S> values = {};
    const bool is_held[2] = {has_row(w.keys, row), has_row(w.keys, row + 1)};
    if (!S::kFetchesAhead) {
      fetch_keys<S>(keys, w, a.k_pool, lane, row, 0);
    }
    if (S::kHasRoomForBoth) {
      fetch_values<S>(values, for_tile(w, tile), a, lane, 0);
    }
    if (!S::kIsWide) {
      next = look_up_key(b.indices, a, task, key + kTileKeys + own);
    }
    Scores<S> scores = {};
    multiply_keys<S>(scores, keys, w, a, a.k_pool, lane, row);
    if (has_qv) {
      const Workspace<typename S::T> second = for_qv(for_tile(w, tile));
      fetch_keys<S>(keys, second, a.v_pool, lane, offset_index_across(row), 0);
      multiply_keys<S>(scores, keys, second, a, a.v_pool, lane, offset_index_across(row));
    }
    if (!S::kHasRoomForBoth) {
      fetch_values<S>(values, for_tile(w, tile), a, lane, 0);
    }
    scale_scores<S>(scores, a, options);
    if (key < seen_by_all.begin || key + kTileKeys > seen_by_all.end || !is_held[0] ||
        !is_held[1]) {
      hide_unseen<S>(scores, w, lane, key, is_held);
    }
    if (vote_on_rescaling<S>(state, scores, w, lane)) {
      rescale_to_new_max<S>(state, scores, w, lane);
    }
    store_weights<S>(state, scores, w, a, lane);
    store_row_offsets(for_tile(w, tile + 1), a, lane.tid, next);
    if (S::kIsWide) {
      next = look_up_key(b.indices, a, task, key + 2 * kTileKeys + own);
    }
    synchronize_threadgroup();
    if (S::kFetchesAhead) {
      fetch_keys<S>(keys, w, a.k_pool, lane, row, 0);
    }
    add_values<S>(state, values, for_tile(w, tile), a, lane);
  }
}

// Every thread has to call it. Afterwards a lane has the whole sums of its own runs of features.
template <typename S>
MF_FUNC void complete_sums(MF_THREAD State<S>& state, uint32_t v_bits, Lane lane) {
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    MF_UNROLL
    for (uint32_t f = 0; f < S::kFeatures; ++f) {
      MF_THREAD float& sum = state.sums[f][i / 2].at[i % 2];
      if (S::kIsDirect) {
        sum = sum_over_parts(sum);
      }
      if (alternates_bytes(S::kRunLength, v_bits) && f % 4 >= 2) {
        put_in_order(state.sums[f & ~2u][i / 2].at[i % 2], sum, lane.coord);
      }
    }
  }
}

// Every thread has to call it. Afterwards all lanes of a column have its whole total.
template <typename S>
MF_FUNC void add_totals(MF_THREAD State<S>& state, Workspace<typename S::T> w, Lane lane) {
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const float total = sum_over_rows(state.total[i / 2].at[i % 2]);
    if (lane.coord.row == 0 && lane.writes) {
      exchange_for(w, lane, i)[lane.simdgroup] = total;
    }
  }
  synchronize_threadgroup();
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const MF_SHARED float* all = exchange_for(w, lane, i);
    state.total[i / 2].at[i % 2] = (all[0] + all[1]) + (all[2] + all[3]);
  }
}

// Finishes a head, and writes the run of its output from `feature` on. The first has the lse too.
template <typename T, uint32_t kLength>
MF_FUNC void write_output(
    const MF_THREAD Buffers<T>& b,
    const MF_CONSTANT Args& a,
    Sequence sequence,
    Column column,
    Softmax softmax,
    bool has_prior,
    uint32_t feature,
    MF_THREAD float* sums) {
  const uint32_t row = output_row(a, sequence, column);
  if (has_prior) {
    const Rescales rescales = merge(softmax, softmax_of_prior(b.prior_lse[row]));
    const Run<T, kLength> prior =
        read_whole<T, kLength>(b.prior + int64_t(row) * a.v_size + feature);
    MF_UNROLL
    for (uint32_t i = 0; i < kLength; ++i) {
      sums[i] = Scalar::fma(sums[i], rescales.own, element(prior, i) * rescales.other);
    }
  }
  const bool has_sink = a.sinks.type != kNoWeights && sequence.index < a.batch.sequences;
  const float sink = has_sink ? load_weight<T>(b.sinks, a.sinks, column.head * a.sinks.stride) : 0;
  const Ending ending = finish(softmax, has_sink, sink);
  MF_UNROLL
  for (uint32_t i = 0; i < kLength; ++i) {
    sums[i] *= ending.factor;
  }
  write_run(
      b.out + int64_t(row) * a.v_size + feature, a.v_size - feature, a.v_size % 8 == 0,
      run_of<T, kLength>(sums));
  if (a.has_lse && feature == 0) {
    b.lse[row] = ending.lse;
  }
}

// A sequence of one span gets its output here. Any other leaves its sums to the merge.
template <typename S>
MF_FUNC void write_results(
    const MF_THREAD State<S>& state,
    const MF_THREAD Buffers<typename S::T>& b,
    const MF_CONSTANT Args& a,
    Options options,
    const MF_THREAD Task& task,
    Lane lane) {
  const bool has_prior = options.k_bits == 4 && a.batch.left_to_prior;
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
    const uint32_t index = task.columns.begin + column_in_task(lane, i / 2, i % 2);
    const Column column = column_of(a, task, index);
    const Softmax softmax = {state.running_max[i / 2].at[i % 2], state.total[i / 2].at[i % 2]};
    MF_UNROLL
    for (uint32_t r = 0; r < S::kFeatures / S::kRunLength; ++r) {
      const uint32_t feature = feature_of<S>(a, lane, r);
      if (index >= task.columns.end || feature >= a.v_size || !lane.writes) {
        continue;
      }
      float sums[S::kRunLength];
      MF_UNROLL
      for (uint32_t f = 0; f < S::kRunLength; ++f) {
        sums[f] = state.sums[r * S::kRunLength + f][i / 2].at[i % 2];
      }
      if (task.spans == 1) {
        write_output<typename S::T, S::kRunLength>(
            b, a, task.sequence, column, softmax, has_prior, feature, sums);
        continue;
      }
      MF_DEVICE float* to = b.partials + partial_offset(a, task, column);
      write_run(
          (MF_DEVICE uint32_t*)to + feature, S::kRunLength, true,
          run_of<Float32, S::kRunLength>(sums));
      if (feature == 0) {
        // Without the zeros, a cache would have to read the rest of this chunk from memory.
        const float last[4] = {softmax.running_max, softmax.total, 0.0f, 0.0f};
        write_run(
            (MF_DEVICE uint32_t*)to + a.splitting.pitch - 4, 4, true, run_of<Float32, 4>(last));
      }
    }
  }
}

template <typename S>
MF_FUNC void attend_thread(
    const MF_THREAD Buffers<typename S::T>& b,
    const MF_CONSTANT Args& a,
    Options options,
    uint3 group,
    uint32_t tid,
    MF_SHARED uint4* memory) {
  const LaneCoord coord = coord_of(tid % kSimdWidth);
  const Lane lane = {
      tid, tid / kSimdWidth, coord, S::kIsDirect ? 0 : 2 * coord.part,
      !S::kIsDirect || coord.part == 0};
  Worker worker = find_worker(b.indices, a, group.x, group.y);
  Task task;
  // In a ragged batch most workers have no task, so they leave before anything is prepared.
  if (!next_task(task, worker, b.indices, a)) {
    return;
  }
  Workspace<typename S::T> w = find_workspace<S>(memory, b, a, options, worker.kv_head);
  do {
    State<S> state = {};
    MF_UNROLL
    for (uint32_t i = 0; i < 2 * S::kFragments; ++i) {
      state.running_max[i / 2].at[i % 2] = lowest_max();
    }
    take_tiles<S>(state, w, b, a, options, task, lane);
    complete_sums<S>(state, options.v_bits, lane);
    add_totals<S>(state, w, lane);
    write_results<S>(state, b, a, options, task, lane);
  } while (next_task(task, worker, b.indices, a));
}

}  // namespace attention
}  // namespace mlx_fused
