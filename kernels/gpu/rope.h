// The body of the RoPE family on Metal and CUDA: load, normalise, rotate, store, quantize.
#pragma once

#include "kernels/gpu/lane.h"
#include "kernels/gpu/quantize.h"

namespace mlx_fused {

// The fused path gives the first threadgroups to Q, the next to K and the last to V.
MF_FUNC uint32_t part_of(const MF_CONSTANT RopeArgs& a, uint32_t group) {
  return uint32_t(group >= a.parts[kPartK].first_threadgroup) +
      uint32_t(group >= a.parts[kPartV].first_threadgroup);
}

// Thread `tid` of threadgroup `group`, counted from the first threadgroup of the whole call.
// A threadgroup works on one part, so branches on `part` are uniform and may hold barriers.
// A cell is two floats of `notes` (a sum of squares, and later a range) and two chunks of `rows`.
template <typename T>
MF_FUNC void rope_thread(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    Options options,
    uint32_t which,
    uint32_t group,
    uint32_t tid,
    MF_SHARED float* notes,
    MF_SHARED uint4* rows) {
  typedef typename T::Bits Bits;
  const MF_CONSTANT Part& part = a.parts[which];
  const uint32_t access = options.access;
  const bool norm = options.norm && part.norm.type != kNoWeights;
  const bool quantize = options.quantize && part.bits != 0;

  // A spare thread that has barriers to pass stays on, as item 0 with no heads.
  uint32_t item = (group - part.first_threadgroup) * part.items_per_threadgroup + tid;
  const bool spare = tid >= part.items_per_threadgroup || item >= part.items;
  if (spare && !norm && !quantize) {
    return;
  }
  item = spare ? 0 : item;
  const uint32_t bundle = divide(item, part.lanes);
  const uint32_t lane_index = item - bundle * part.lanes.value;
  const uint32_t token = divide(bundle, part.bundles);
  const uint32_t sequence = options.locator == kSequential ? divide(token, a.length) : 0;
  const uint32_t index = token - sequence * a.length.value;
  const Lane lane = lane_of<T>(part, options.traditional, lane_index);
  const uint32_t head = bundle - token * part.bundles.value;
  const uint32_t head_step = part.bundles.value;
  bool has[kMaxHeadsPerThread];
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
    has[h] =
        h < options.heads_per_thread && !spare && (h == 0 || head + h * head_step < part.heads);
  }

  // All loads of data start before anything waits for one.
  const MF_DEVICE Bits* in = which == kPartQ ? b.q : which == kPartK ? b.k : b.v;
  in += index * part.in_token + head * part.in_head;
  if (options.locator == kSequential) {
    in += offset_of(a.sequences, which, sequence);
  }
  const int64_t in_feature = feature_stride(part.in_feature, access);
  Chunk chunks[kMaxHeadsPerThread][2];
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h, in += head_step * part.in_head) {
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const uint32_t count = has[h] ? lane.count[c] : 0;
      chunks[h][c] = load<T>(in + lane.first[c] * in_feature, in_feature, count, access);
    }
  }

  const Place place = locate(b.indices, a, options.locator, sequence, index);
  LaneAngles<T> angles = {};
  if (lane.rotated) {
    angles = angles_of<T>(b, a, part, options, lane, index, place.position);
  }

  // The cells of this thread and of its bundle's first lane, for its first head.
  const uint32_t own = 2 * tid;
  const uint32_t first = 2 * (tid - lane_index);
  const uint32_t cell_step = 2 * part.items_per_threadgroup;
  float squares[kMaxHeadsPerThread] = {};
  if (norm) {
    MF_UNROLL
    for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
      if (h < options.heads_per_thread && !spare) {
        const float low = add_squares<T>(0.0f, unpack<T>(chunks[h][0]));
        notes[h * cell_step + own] = add_squares<T>(low, unpack<T>(chunks[h][1]));
      }
    }
    synchronize_threadgroup();
    for (uint32_t i = 0; !spare && i < part.lanes.value; ++i) {
      MF_UNROLL
      for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
        squares[h] += h < options.heads_per_thread ? notes[h * cell_step + first + 2 * i] : 0.0f;
      }
    }
  }

  const PoolBuffers<T> pool = which == kPartK ? b.k_pool : b.v_pool;
  const bool written = part.has_pool && place.block != kNowhere;
  const int64_t pool_feature = feature_stride(part.pool.feature, access);
  MF_DEVICE Bits* slot = pool.rows + (written ? row_offset(part.pool, place, head) : 0);
  MF_DEVICE Bits* out = which == kPartQ ? b.q_out : b.k_out;
  out += sequence * part.out_sequence + index * part.out_token + head * part.out_head;
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
    if (has[h] && (norm || lane.rotated)) {
      Values<T> x[2] = {unpack<T>(chunks[h][0]), unpack<T>(chunks[h][1])};
      if (norm) {
        const float factor = inverse_rms(squares[h], part.size, a.norm_eps);
        const MF_DEVICE Bits* gains = which == kPartQ ? b.q_norm : b.k_norm;
        MF_UNROLL
        for (uint32_t c = 0; c < 2; ++c) {
          const Values<T> own_gains =
              load_weights<T>(gains, part.norm, lane.first[c], lane.count[c], access);
          x[c] = normalize<T>(x[c], factor, own_gains);
        }
      }
      if (lane.rotated) {
        rotate_lane<T>(x[0], x[1], angles, options.traditional);
      }
      chunks[h][0] = pack<T>(x[0]);
      chunks[h][1] = pack<T>(x[1]);
    }
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const uint32_t count = has[h] ? lane.count[c] : 0;
      if (part.has_out) {
        store<T>(out + lane.first[c], 1, count, access, chunks[h][c]);
      }
      if (quantize) {
        MF_SHARED Bits* row = (MF_SHARED Bits*)(rows + h * cell_step + first);
        stage<T>(row + lane.first[c], count, access, chunks[h][c]);
      } else if (written) {
        store<T>(slot + lane.first[c] * pool_feature, pool_feature, count, access, chunks[h][c]);
      }
    }
    out += head_step * part.out_head;
    slot += head_step * part.pool.head;
  }

  if (quantize) {
    const bool encodes = written && !spare && 2 * lane_index * T::kWidth < part.size;
    const uint32_t end = encodes ? part.heads : 0;
    synchronize_threadgroup();
    for (uint32_t h = head, cell = own; h < end; h += head_step, cell += cell_step) {
      note_range<T>(rows + cell, notes + cell);
    }
    synchronize_threadgroup();
    for (uint32_t h = head, cell = own; h < end; h += head_step, cell += cell_step) {
      quantize_lane<T>(rows + cell, notes + cell, pool, part, place, h, lane_index);
    }
  }
}

}  // namespace mlx_fused
