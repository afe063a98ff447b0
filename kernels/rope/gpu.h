// The body of the RoPE family on Metal and CUDA. rope_thread, at the end, takes the stages in
// order.
#pragma once

#include "kernels/paged/gpu_write.h"
#include "kernels/rope/lane.h"

namespace mlx_fused {
namespace rope {

// What one thread works on: one lane of up to kMaxHeadsPerThread heads of one token.
struct Item {
  uint32_t which;  // The part: Q, K or V.
  uint32_t sequence;
  uint32_t index;  // Of the token in its sequence.
  uint32_t head;   // The first. The others follow part.bundles apart.
  uint32_t lane_index;
  Lane lane;
  bool spare;  // There is no work left for this thread.
  bool has[kMaxHeadsPerThread];
};

// A lane's share of one head.
struct Share {
  Chunk chunks[2];
};

// The threadgroup memory through which the lanes of a head talk. Each head of each thread has a
// cell: two floats of `notes` (a sum of squares, and later a range) and two chunks of `rows`.
struct Cells {
  MF_SHARED float* notes;
  MF_SHARED uint4* rows;
  uint32_t own;     // Where this thread's cell for its first head begins, in both.
  uint32_t first;   // The same for the first lane of its heads.
  uint32_t stride;  // From one head to the next.
};

// Q has the first threadgroups of a call, K the next and V the last.
MF_FUNC uint32_t part_of(const MF_CONSTANT RopeArgs& a, uint32_t group) {
  return uint32_t(group >= a.parts[kPartK].first_threadgroup) +
      uint32_t(group >= a.parts[kPartV].first_threadgroup);
}

// A spare thread takes item 0, with no heads.
template <typename T>
MF_FUNC Item find_item(
    const MF_CONSTANT RopeArgs& a, Options options, uint32_t which, uint32_t number, bool spare) {
  const MF_CONSTANT Part& part = a.parts[which];
  number = spare ? 0 : number;
  const uint32_t bundle = divide(number, part.lanes);
  const uint32_t token = divide(bundle, part.bundles);
  Item item;
  item.which = which;
  item.sequence = options.locator == kSequential ? divide(token, a.length) : 0;
  item.index = token - item.sequence * a.length.value;
  item.head = bundle - token * part.bundles.value;
  item.lane_index = number - bundle * part.lanes.value;
  item.lane = lane_of<T>(part, options.traditional, item.lane_index);
  item.spare = spare;
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
    item.has[h] = h < options.heads_per_thread && !spare &&
        (h == 0 || item.head + h * part.bundles.value < part.heads);
  }
  return item;
}

MF_FUNC Cells find_cells(
    MF_SHARED uint4* memory,
    const MF_CONSTANT RopeArgs& a,
    const MF_THREAD Item& item,
    uint32_t tid) {
  const Cells cells = {
      (MF_SHARED float*)memory, memory + a.first_row_chunk, 2 * tid, 2 * (tid - item.lane_index),
      2 * a.parts[item.which].items_per_threadgroup};
  return cells;
}

template <typename T>
MF_FUNC void load_heads(
    MF_THREAD Share* shares,
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    Options options,
    const MF_THREAD Item& item) {
  const MF_CONSTANT Part& part = a.parts[item.which];
  const MF_DEVICE typename T::Bits* in = item.which == kPartQ ? b.q
      : item.which == kPartK                                  ? b.k
                                                              : b.v;
  in += item.index * part.in_token + item.head * part.in_head;
  if (options.locator == kSequential) {
    in += offset_of(a.sequences, item.which, item.sequence);
  }
  const int64_t stride = feature_stride(part.in_feature, options.access);
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h, in += part.bundles.value * part.in_head) {
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const uint32_t count = item.has[h] ? item.lane.count[c] : 0;
      shares[h].chunks[c] =
          load<T>(in + item.lane.first[c] * stride, stride, count, options.access);
    }
  }
}

template <typename T>
MF_FUNC void add_bias(
    MF_THREAD Share* shares,
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT Part& part,
    Options options,
    const MF_THREAD Item& item) {
  const MF_DEVICE typename T::Bits* bias = item.which == kPartQ ? b.q_bias
      : item.which == kPartK                                    ? b.k_bias
                                                                : b.v_bias;
  const int64_t stride = feature_stride(part.bias.stride, options.access);
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
    const int64_t head = int64_t(item.head + h * part.bundles.value) * part.size;
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      if (item.has[h]) {
        const Values<T> own = unpack<T>(load<T>(
            bias + (head + item.lane.first[c]) * stride, stride, item.lane.count[c],
            options.access));
        Values<T> x = unpack<T>(shares[h].chunks[c]);
        MF_UNROLL
        for (uint32_t i = 0; i < T::kWidth; ++i) {
          x.at[i] += own.at[i];
        }
        shares[h].chunks[c] = pack<T>(x);
      }
    }
  }
}

// Adds each whole head's squares to `squares`. Every thread of the threadgroup has to call it.
template <typename T>
MF_FUNC void sum_squares(
    MF_THREAD float* squares,
    const MF_THREAD Share* shares,
    const MF_CONSTANT Part& part,
    Options options,
    const MF_THREAD Item& item,
    Cells cells) {
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
    if (h < options.heads_per_thread && !item.spare) {
      const float low = add_squares<T>(0.0f, unpack<T>(shares[h].chunks[0]));
      cells.notes[h * cells.stride + cells.own] =
          add_squares<T>(low, unpack<T>(shares[h].chunks[1]));
    }
  }
  synchronize_threadgroup();
  for (uint32_t i = 0; !item.spare && i < part.lanes.value; ++i) {
    MF_UNROLL
    for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
      const uint32_t cell = h * cells.stride + cells.first + 2 * i;
      squares[h] += h < options.heads_per_thread ? cells.notes[cell] : 0.0f;
    }
  }
}

// Nothing is rounded between the two.
template <typename T>
MF_FUNC Share normalize_and_rotate(
    Share share,
    float squares,
    const MF_THREAD LaneAngles<T>& angles,
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    Options options,
    const MF_THREAD Item& item) {
  const MF_CONSTANT Part& part = a.parts[item.which];
  Values<T> x[2] = {unpack<T>(share.chunks[0]), unpack<T>(share.chunks[1])};
  if (options.norm) {
    const float factor = inverse_rms(squares, part.size, a.norm_eps);
    const MF_DEVICE typename T::Bits* weights = item.which == kPartQ ? b.q_norm : b.k_norm;
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const Values<T> own = load_weights<T>(
          weights, part.norm, item.lane.first[c], item.lane.count[c], options.access);
      x[c] = normalize<T>(x[c], factor, own);
    }
  }
  if (item.lane.rotated) {
    rotate_lane<T>(x[0], x[1], angles, options.traditional);
  }
  const Share result = {{pack<T>(x[0]), pack<T>(x[1])}};
  return result;
}

// Where a thread's next head goes.
template <typename T>
struct Targets {
  MF_DEVICE typename T::Bits* out;
  MF_DEVICE typename T::Bits* slot;
  bool writes_out;
  bool writes_slot;
};

// A call with recent pools has no output for K or V, so those pools take that place.
template <typename T>
MF_FUNC Targets<T> find_targets(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    Options options,
    const MF_THREAD Item& item,
    Place place) {
  const MF_CONSTANT Part& part = a.parts[item.which];
  Targets<T> to;
  to.writes_out = part.has_out != 0;
  to.writes_slot = part.has_pool && place.block != kNowhere;
  to.slot = item.which == kPartK ? b.k_pool.rows : b.v_pool.rows;
  to.slot += to.writes_slot ? row_offset(part.pool.rows, place, item.head) : 0;
  to.out = item.which == kPartQ ? b.q_out : b.k_out;
  to.out +=
      item.sequence * part.out_sequence + item.index * part.out_token + item.head * part.out_head;
  if (options.quantize && a.recent_capacity > 0) {
    MF_DEVICE typename T::Bits* row = recent_row<T>(b, a, item.which, item.sequence, item.index);
    to.writes_out = row != nullptr;
    to.out = row + (to.writes_out ? item.head * part.out_head : 0);
  }
  return to;
}

// Stores head `h` in the output and in its slot, and moves `to` on. A head for a quantized pool
// goes to threadgroup memory in place of the slot.
template <typename T>
MF_FUNC void store_head(
    MF_THREAD Targets<T>& to,
    Share share,
    uint32_t h,
    const MF_CONSTANT Part& part,
    Options options,
    const MF_THREAD Item& item,
    Cells cells) {
  typedef typename T::Bits Bits;
  const int64_t stride = feature_stride(part.pool.rows.feature, options.access);
  MF_UNROLL
  for (uint32_t c = 0; c < 2; ++c) {
    const uint32_t first = item.lane.first[c];
    const uint32_t count = item.has[h] ? item.lane.count[c] : 0;
    if (to.writes_out) {
      store<T>(to.out + first, 1, count, options.access, share.chunks[c]);
    }
    if (options.quantize) {
      MF_SHARED Bits* row = (MF_SHARED Bits*)(cells.rows + h * cells.stride + cells.first);
      stage<T>(row + first, count, options.access, share.chunks[c]);
    } else if (to.writes_slot) {
      store<T>(to.slot + first * stride, stride, count, options.access, share.chunks[c]);
    }
  }
  to.out += part.bundles.value * part.out_head;
  to.slot += part.bundles.value * part.pool.rows.head;
}

// Encodes the heads in threadgroup memory into their slot. Every thread has to call it.
template <typename T>
MF_FUNC void quantize_heads(
    PoolBuffers<T> pool,
    const MF_CONSTANT Part& part,
    const MF_THREAD Item& item,
    Place place,
    bool writes_slot,
    Cells cells) {
  const bool encodes = writes_slot && !item.spare && 2 * item.lane_index * T::kWidth < part.size;
  const uint32_t end = encodes ? part.heads : 0;
  const uint32_t apart = part.bundles.value;
  synchronize_threadgroup();
  for (uint32_t h = item.head, cell = cells.own; h < end; h += apart, cell += cells.stride) {
    note_range<T>(
        lane_values<T>(cells.rows + cell, part.pool, item.lane_index), cells.notes + cell);
  }
  synchronize_threadgroup();
  for (uint32_t h = item.head, cell = cells.own; h < end; h += apart, cell += cells.stride) {
    const LaneValues<T> x = lane_values<T>(cells.rows + cell, part.pool, item.lane_index);
    quantize_lane<T>(x, cells.notes + cell, pool, part.pool, place, h, item.lane_index);
  }
}

// Thread `tid` of threadgroup `group` of a dispatch. A threadgroup works on one part, so branches
// on the part are uniform and may hold barriers.
template <typename T>
MF_FUNC void rope_thread(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    Options options,
    uint32_t group,
    uint32_t tid,
    MF_SHARED uint4* memory) {
  if (options.only_part != kParts) {
    group += a.parts[options.only_part].first_threadgroup;
  }
  const uint32_t which = part_of(a, group);
  const MF_CONSTANT Part& part = a.parts[which];
  const bool has_bias = options.norm && part.bias.type != kNoWeights;
  options.norm = options.norm && part.norm.type != kNoWeights;
  options.quantize = options.quantize && part.pool.bits != 0;

  // A spare thread stays on if there are barriers to pass.
  const uint32_t number = (group - part.first_threadgroup) * part.items_per_threadgroup + tid;
  const bool spare = tid >= part.items_per_threadgroup || number >= part.items;
  if (spare && !options.norm && !options.quantize) {
    return;
  }
  const Item item = find_item<T>(a, options, which, number, spare);

  // All loads of data start before anything waits for one.
  Share shares[kMaxHeadsPerThread];
  load_heads<T>(shares, b, a, options, item);
  LaneRates<T> rates = {};
  if (item.lane.rotated) {
    rates = fetch_rates<T>(b, a, part, options, item.lane);
  }

  const Token token = locate(b.indices, a, options.locator, item.sequence, item.index);
  LaneAngles<T> angles = {};
  if (item.lane.rotated) {
    angles = angles_of<T>(b, a, part, options, item.lane, rates, item.index, token.position);
  }

  if (has_bias) {
    add_bias<T>(shares, b, part, options, item);
  }
  const Cells cells = find_cells(memory, a, item, tid);
  float squares[kMaxHeadsPerThread] = {};
  if (options.norm) {
    sum_squares<T>(squares, shares, part, options, item, cells);
  }

  Targets<T> to = find_targets<T>(b, a, options, item, token.place);
  MF_UNROLL
  for (uint32_t h = 0; h < kMaxHeadsPerThread; ++h) {
    if (item.has[h] && (options.norm || item.lane.rotated)) {
      shares[h] = normalize_and_rotate<T>(shares[h], squares[h], angles, b, a, options, item);
    }
    store_head<T>(to, shares[h], h, part, options, item, cells);
  }

  if (options.quantize) {
    const PoolBuffers<T> pool = which == kPartK ? b.k_pool : b.v_pool;
    quantize_heads<T>(pool, part, item, token.place, to.writes_slot, cells);
  }
}

}  // namespace rope
}  // namespace mlx_fused
