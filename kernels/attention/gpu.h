// The body of paged_attention on Metal and CUDA. A threadgroup does one task at a time.
#pragma once

#include "kernels/attention/step.h"

namespace mlx_fused {
namespace attention {

template <typename T>
MF_FUNC Workspace<T> find_workspace(
    MF_SHARED uint4* memory,
    const MF_THREAD Buffers<T>& b,
    const MF_CONSTANT Args& a,
    Options options,
    uint32_t kv_head) {
  const MF_CONSTANT Layout& at = a.share.layout;
  const Workspace<T> w = {
      memory,
      (MF_SHARED float*)(memory + at.exchange),
      (MF_SHARED Range*)(memory + at.seen),
      (MF_SHARED uint32_t*)(memory + at.votes),
      memory + at.queries,
      {b.k_pool, (MF_SHARED int64_t*)(memory + at.k_notes), options.k_bits, options.k_is_whole != 0,
       a.k_size, kv_head},
      {b.v_pool, (MF_SHARED int64_t*)(memory + at.v_notes), options.v_bits, options.v_is_whole != 0,
       a.v_size, kv_head}};
  return w;
}

// Puts the task's queries, and the keys that each sees, in threadgroup memory. The columns past the
// task's are zeros that see nothing.
template <typename S>
MF_FUNC void share_queries(
    Workspace<typename S::T> w,
    const MF_DEVICE typename S::T::Bits* q,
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
  q += query_offset(a, task.sequence, column);
  const uint32_t together = AlongRow<T>::kRuns;
  const uint32_t operands = index < a.share.columns ? a.share.layout.operands : 0;
  for (uint32_t i = tid % lanes; i < 4 * operands; i += lanes) {
    const uint32_t operand = i / 4;
    const uint32_t run = operand / together * 4 * together +
        run_along<T>(w.keys.bits != 0, i % 4, operand % together);
    const uint32_t count = present ? a.k_size - smaller(8 * run, a.k_size) : 0;
    const MF_DEVICE typename T::Bits* from = q + 8 * run * a.q_feature;
    MF_SHARED uint4* to = run_in<T>(operand_at<S>(w.queries, a, operand), index, i % 4);
    if (a.q_is_whole && count > 0) {
      write_chunks(to, read_whole<T, 8>(from));
    } else {
      write_chunks(to, read_elements<T, 8>(from, a.q_feature, count));
    }
  }
}

// The same, with the notes on V of step `step`.
template <typename T>
MF_FUNC Workspace<T> for_step(Workspace<T> w, uint32_t step) {
  w.values.notes += step % 2 * (w.values.bits ? 3 : 1) * kStepKeys;
  return w;
}

// Half of the threads look after a row of K each, and the others after a row of V.
template <typename T>
MF_FUNC void note_rows(Workspace<T> w, const MF_CONSTANT Args& a, uint32_t tid, Lookup lookup) {
  const Place place = place_of(a.batch.paging, lookup);
  if (tid < kStepKeys) {
    note_row(w.keys, a.k_pool, tid, place);
  } else {
    note_row(w.values, a.v_pool, note_for_across(tid - kStepKeys), place);
  }
}

// Takes all steps of a task. The table is read a step ahead, and V as soon as there are registers
// for it.
//
// Between a step's two barriers, threads write its weights and the notes for the next step.
template <typename S>
MF_FUNC void take_steps(
    MF_THREAD State<S>& state,
    Workspace<typename S::T> w,
    const MF_THREAD Buffers<typename S::T>& b,
    const MF_CONSTANT Args& a,
    Options options,
    const MF_THREAD Task& task,
    Lane lane) {
  const uint32_t own = lane.tid % kStepKeys;
  const Lookup first = look_up_key(b.indices, a, task, task.keys.begin + own);
  Lookup next = look_up_key(b.indices, a, task, task.keys.begin + kStepKeys + own);
  share_queries<S>(w, b.q, a, task, lane.tid);
  note_rows(w, a, lane.tid, first);
  synchronize_threadgroup();
  Keys<S> keys = {};
  if (S::kFetchesAhead) {
    fetch_keys<S>(keys, w, a, lane, 0);
  }
  const Range seen_by_all = {
      w.seen[task.columns.end - task.columns.begin - 1].begin, w.seen[0].end};

  for (uint32_t step = 0, key = task.keys.begin; key < task.keys.end; ++step, key += kStepKeys) {
    ValuePieces<S> values = {};
    if (!S::kFetchesAhead) {
      fetch_keys<S>(keys, w, a, lane, 0);
    }
    if (S::kHasRoomForBoth) {
      fetch_values<S>(values, for_step(w, step), a, lane, 0);
    }
    Scores<S> scores = multiply_keys<S>(keys, w, a, lane);
    if (!S::kHasRoomForBoth) {
      fetch_values<S>(values, for_step(w, step), a, lane, 0);
    }
    scale_scores<S>(scores, w, a, options, lane);
    if (key < seen_by_all.begin || key + kStepKeys > seen_by_all.end) {
      hide_unseen<S>(scores, w, lane, key);
    }
    if (vote_on_peaks<S>(state, scores, w, lane)) {
      raise_peaks<S>(state, scores, w, lane);
    }
    share_weights<S>(state, scores, w, a, lane);
    note_rows(for_step(w, step + 1), a, lane.tid, next);
    next = look_up_key(b.indices, a, task, key + 2 * kStepKeys + own);
    synchronize_threadgroup();
    if (S::kFetchesAhead) {
      fetch_keys<S>(keys, w, a, lane, 0);
    }
    add_values<S>(state, values, for_step(w, step), a, lane);
  }
}

// Every thread has to call it. Afterwards all lanes of a column have its whole total.
template <typename S>
MF_FUNC void add_totals(MF_THREAD State<S>& state, Workspace<typename S::T> w, Lane lane) {
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kTiles; ++i) {
    const float total = sum_over_rows(state.total[i / 2].at[i % 2]);
    if (lane.spot.row == 0) {
      exchange_for(w, lane, i)[lane.simdgroup] = total;
    }
  }
  synchronize_threadgroup();
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kTiles; ++i) {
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
    uint32_t feature,
    MF_THREAD float* sums) {
  const bool has_sink = a.sinks.type != kNoWeights && sequence.index < a.batch.sequences;
  const float sink = has_sink ? load_weight<T>(b.sinks, a.sinks, column.head * a.sinks.stride) : 0;
  const Ending ending = finish(softmax, has_sink, sink);
  MF_UNROLL
  for (uint32_t i = 0; i < kLength; ++i) {
    sums[i] *= ending.factor;
  }
  const uint32_t row = output_row(a, sequence, column);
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
    const MF_THREAD Task& task,
    Lane lane) {
  MF_UNROLL
  for (uint32_t i = 0; i < 2 * S::kTiles; ++i) {
    const uint32_t index = task.columns.begin + column_in_task(lane, i / 2, i % 2);
    const Column column = column_of(a, task, index);
    const Softmax softmax = {state.peak[i / 2].at[i % 2], state.total[i / 2].at[i % 2]};
    MF_UNROLL
    for (uint32_t r = 0; r < S::kFeatures / S::kRunLength; ++r) {
      const uint32_t feature = feature_of<S>(a, lane, r);
      if (index >= task.columns.end || feature >= a.v_size) {
        continue;
      }
      float sums[S::kRunLength];
      MF_UNROLL
      for (uint32_t f = 0; f < S::kRunLength; ++f) {
        sums[f] = state.sums[r * S::kRunLength + f][i / 2].at[i % 2];
      }
      if (task.spans == 1) {
        write_output<typename S::T, S::kRunLength>(
            b, a, task.sequence, column, softmax, feature, sums);
        continue;
      }
      MF_DEVICE float* to = b.partials + partial_offset(a, task, column);
      write_run(
          (MF_DEVICE uint32_t*)to + feature, S::kRunLength, true,
          run_of<Float32, S::kRunLength>(sums));
      if (feature == 0) {
        to[a.splitting.pitch - 4] = softmax.peak;
        to[a.splitting.pitch - 3] = softmax.total;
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
  const Lane lane = {tid, tid / kSimdWidth, spot_of(tid % kSimdWidth)};
  Worker worker = find_worker(b.indices, a, group.x, group.y);
  Workspace<typename S::T> w = find_workspace(memory, b, a, options, worker.kv_head);
  for (Task task; next_task(task, worker, b.indices, a);) {
    State<S> state = {};
    MF_UNROLL
    for (uint32_t i = 0; i < 2 * S::kTiles; ++i) {
      state.peak[i / 2].at[i % 2] = lowest_peak();
    }
    take_steps<S>(state, w, b, a, options, task, lane);
    add_totals<S>(state, w, lane);
    write_results<S>(state, b, a, task, lane);
  }
}

}  // namespace attention
}  // namespace mlx_fused
