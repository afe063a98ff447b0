// The body of the RoPE family on Metal and CUDA: load, normalise, rotate, store, quantize.
#pragma once

#include "kernels/gpu/lane.h"
#include "kernels/gpu/quantize.h"

namespace mlx_fused {

// Threadgroup memory, used only with the norm and with quantized pools.
enum : uint32_t {
  kSquaresSize = kMaxHeadsPerThread * kMaxThreads,
  kStageSize = kMaxQuantizedHeadsPerThread * kMaxThreads * 2,
};

// The fused path gives the first threadgroups to Q, the next to K and the last to V.
MF_FUNC uint32_t part_of(const MF_CONSTANT RopeArgs& a, uint32_t group) {
  return uint32_t(group >= a.parts[kPartK].first_threadgroup) +
      uint32_t(group >= a.parts[kPartV].first_threadgroup);
}

// Thread `tid` of threadgroup `group`, counted from the first threadgroup of the whole call.
// A threadgroup works on one part, so branches on `part` are uniform and may hold barriers.
template <typename T>
MF_FUNC void rope_thread(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    Options options,
    uint32_t which,
    uint32_t group,
    uint32_t tid,
    MF_SHARED float* squares,
    MF_SHARED uint4* stage) {
  typedef typename T::Bits Bits;
  const MF_CONSTANT Part& part = a.parts[which];
  const bool vector = options.vector;
  const bool norm = options.norm && part.norm.type != kNoWeights;
  const bool quantize = options.quantize && part.bits != 0;
  const uint32_t most_heads = options.quantize ? kMaxQuantizedHeadsPerThread : kMaxHeadsPerThread;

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
  const uint32_t head = (bundle - token * part.bundles.value) * options.heads_per_thread;
  const uint32_t heads = spare ? 0 : smaller(options.heads_per_thread, part.heads - head);
  const uint32_t sequence = options.locator == kSequential ? divide(token, a.length) : 0;
  const uint32_t index = token - sequence * a.length.value;
  const Lane lane = lane_of<T>(part, options.traditional, lane_index);

  // All loads of data start before anything waits for one.
  const MF_DEVICE Bits* in = which == kPartQ ? b.q : which == kPartK ? b.k : b.v;
  in += index * part.in_token + head * part.in_head;
  if (options.locator == kSequential) {
    in += offset_of(a.sequences, which, sequence);
  }
  const int64_t in_feature = vector ? 1 : part.in_feature;
  Chunk chunks[kMaxHeadsPerThread][2];
  MF_UNROLL
  for (uint32_t h = 0; h < most_heads; ++h) {
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const MF_DEVICE Bits* from = in + h * part.in_head + lane.first[c] * in_feature;
      chunks[h][c] = load<T>(from, in_feature, h < heads ? lane.count[c] : 0, vector);
    }
  }

  const Place place = locate(b.indices, a, options.locator, sequence, index);
  LaneAngles<T> angles = {};
  if (lane.rotated) {
    angles = angles_of<T>(b, a, part, options, lane, index, place.position);
  }

  const uint32_t first_tid = tid - lane_index;
  if (norm) {
    MF_UNROLL
    for (uint32_t h = 0; h < most_heads; ++h) {
      const float low = add_squares<T>(0.0f, unpack<T>(chunks[h][0]));
      squares[h * kMaxThreads + tid] = add_squares<T>(low, unpack<T>(chunks[h][1]));
    }
    synchronize_threadgroup();
  }

  const PoolBuffers<T> pool = which == kPartK ? b.k_pool : b.v_pool;
  const bool written = part.has_pool && place.block != kNowhere;
  const int64_t pool_feature = vector ? 1 : part.pool.feature;
  MF_DEVICE Bits* out = which == kPartQ ? b.q_out : b.k_out;
  out += sequence * part.out_sequence + index * part.out_token + head * part.out_head;
  MF_DEVICE Bits* row = pool.rows + (written ? row_offset(part.pool, place, head) : 0);
  MF_UNROLL
  for (uint32_t h = 0; h < most_heads; ++h) {
    if (h >= heads) {
      continue;
    }
    if (norm || lane.rotated) {
      Values<T> x[2] = {unpack<T>(chunks[h][0]), unpack<T>(chunks[h][1])};
      if (norm) {
        float sum = 0.0f;
        for (uint32_t i = 0; i < part.lanes.value; ++i) {
          sum += squares[h * kMaxThreads + first_tid + i];
        }
        const float factor = inverse_rms(sum, part.size, a.norm_eps);
        const MF_DEVICE Bits* gains = which == kPartQ ? b.q_norm : b.k_norm;
        MF_UNROLL
        for (uint32_t c = 0; c < 2; ++c) {
          x[c] = normalize<T>(
              x[c], factor, load_weights<T>(gains, part.norm, lane.first[c], lane.count[c], vector));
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
      if (part.has_out) {
        store<T>(out + h * part.out_head + lane.first[c], 1, lane.count[c], vector, chunks[h][c]);
      }
      if (quantize) {
        MF_SHARED Bits* staged = (MF_SHARED Bits*)(stage + 2 * (h * kMaxThreads + first_tid));
        store_as<T, MF_SHARED uint4*>(staged + lane.first[c], 1, lane.count[c], vector, chunks[h][c]);
      } else if (written) {
        MF_DEVICE Bits* to = row + h * part.pool.head + lane.first[c] * pool_feature;
        store<T>(to, pool_feature, lane.count[c], vector, chunks[h][c]);
      }
    }
  }

  if (quantize) {
    synchronize_threadgroup();
    for (uint32_t h = 0; written && h < heads; ++h) {
      const MF_SHARED uint4* staged = stage + 2 * (h * kMaxThreads + first_tid);
      quantize_lane<T>(staged, pool, part, place, head + h, lane_index);
    }
  }
}

}  // namespace mlx_fused
