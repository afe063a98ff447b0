// The body of the gated delta step on Metal and CUDA.
//
// A threadgroup has one value head of one sequence. It takes the tokens in passes. A pass prepares
// its tokens in threadgroup memory, takes each row of the state through all of them in registers,
// and then normalises their results.
#pragma once

#include "kernels/common/gpu/chunk.h"
#include "kernels/delta/gates.h"

namespace mlx_fused {
namespace delta {

enum : uint32_t { kMaxTurns = kMaxKeySize / kTurn, kSimdGroups = kMaxThreads / kSimdWidth };

struct Pass {
  Head head;
  Layout layout;
  uint32_t first;  // Token.
  uint32_t count;
  MF_SHARED float* memory;
};

template <typename T>
MF_FUNC void prepare(
    Buffers<T> b, const MF_CONSTANT Args& a, Options options, Pass pass, uint32_t tid) {
  const Layout at = pass.layout;
  const uint32_t features = 2 * at.key + a.value_size;
  MF_NO_UNROLL
  for (uint32_t item = tid; item < pass.count * features; item += kMaxThreads) {
    const uint32_t t = item / features;
    const uint32_t part = smaller(item % features / at.key, kValues);
    const uint32_t i = item % features - part * at.key;
    const Channels<T> c = channels_of<T>(b, a, pass.head, part);
    float value = 0.0f;
    if (i < c.count) {
      value = silu<Scalar>(convolve<T>(b, c, a, options, pass.head, pass.first + t, i));
      if (pass.first + t == 0 && (part == kValues || pass.head.is_first)) {
        shift_window<T>(b, c, a, options, pass.head, i);
      }
    }
    pass.memory[t * at.size + (part == kValues ? at.value : part * at.key) + i] = value;
  }
  // These go to the last threads, which have had the least to do.
  const uint32_t gates = options.has_feature_gates ? at.key : 1;
  MF_NO_UNROLL
  for (uint32_t item = kMaxThreads - 1 - tid; item < pass.count * gates; item += kMaxThreads) {
    const uint32_t t = item / gates;
    const uint32_t i = item % gates;
    pass.memory[t * at.size + at.decay + i] =
        i < a.key_size ? decay_of<T>(b, a, pass.head, pass.first + t, i) : 0.0f;
    if (i == 0) {
      pass.memory[t * at.size + at.scalars + 2] = beta_of<T>(b, a, pass.head, pass.first + t);
    }
  }
}

MF_FUNC float squares_of(const MF_SHARED float* x, uint32_t count, uint32_t lane) {
  float sum = 0.0f;
  for (uint32_t i = lane; i < count; i += kSimdWidth) {
    sum = Scalar::fma(x[i], x[i], sum);
  }
  return sum_over_simdgroup(sum);
}

MF_FUNC void normalize_keys(const MF_CONSTANT Args& a, Pass pass, uint32_t tid) {
  for (uint32_t item = tid / kSimdWidth; item < 2 * pass.count; item += kSimdGroups) {
    const uint32_t part = item % 2;
    MF_SHARED float* own = pass.memory + item / 2 * pass.layout.size;
    const float squares = squares_of(own + part * pass.layout.key, a.key_size, tid % kSimdWidth);
    if (tid % kSimdWidth == 0) {
      own[pass.layout.scalars + part] =
          a.settings.gains[part] * inverse_rms(squares, a.key_size, a.settings.qk_eps);
    }
  }
}

MF_FUNC float sum_over_row(float x) {
  MF_UNROLL
  for (uint32_t distance = 1; distance < kRowLanes; distance *= 2) {
    x += from_lane_xor(x, uint16_t(distance));
  }
  return x;
}

MF_FUNC Values<Float32> four_of(const MF_SHARED float* from) {
  const float4 wide = *(const MF_SHARED float4*)from;
  const Values<Float32> four = {{wide.x, wide.y, wide.z, wide.w}};
  return four;
}

// A lane's share of one row of the state.
struct StateRow {
  Values<Float32> turns[kMaxTurns];
};

// Takes one token, whose numbers start at `own`, and returns this row's feature of its result.
MF_FUNC float recur(
    MF_THREAD StateRow& s,
    const MF_SHARED float* own,
    Layout at,
    Options options,
    uint32_t row,
    uint32_t column) {
  const float one_decay = own[at.decay];
  float known = 0.0f;
  MF_UNROLL
  for (uint32_t turn = 0; turn < kMaxTurns; ++turn) {
    if (turn < options.turns) {
      const Values<Float32> key = four_of(own + at.key + turn * kTurn + column);
      Values<Float32> decay = {{one_decay, one_decay, one_decay, one_decay}};
      if (options.has_feature_gates) {
        decay = four_of(own + at.decay + turn * kTurn + column);
      }
      MF_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        s.turns[turn].at[i] *= decay.at[i];
        known = Scalar::fma(s.turns[turn].at[i], key.at[i], known);
      }
    }
  }
  const float key_factor = own[at.scalars + kKeys];
  const float error = own[at.value + row] - sum_over_row(known) * key_factor;
  const float change = error * own[at.scalars + 2] * key_factor;
  float result = 0.0f;
  MF_UNROLL
  for (uint32_t turn = 0; turn < kMaxTurns; ++turn) {
    if (turn < options.turns) {
      const Values<Float32> query = four_of(own + turn * kTurn + column);
      const Values<Float32> key = four_of(own + at.key + turn * kTurn + column);
      MF_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        s.turns[turn].at[i] = Scalar::fma(change, key.at[i], s.turns[turn].at[i]);
        result = Scalar::fma(s.turns[turn].at[i], query.at[i], result);
      }
    }
  }
  return sum_over_row(result) * own[at.scalars + kQueries];
}

// After the first pass, a thread reads back what it wrote itself. Past the last row it gets zeros.
template <typename T>
MF_FUNC StateRow load_row(
    Buffers<T> b,
    const MF_CONSTANT Args& a,
    Options options,
    Pass pass,
    uint32_t row,
    uint32_t column) {
  const bool is_given = pass.first == 0 && !a.is_in_place;  // Metal's buffers must not alias.
  const bool exists = row < a.value_size && !(is_given && a.state.type == kNoFloats);
  const int64_t stride = is_given ? feature_stride(a.state.feature, options.access) : 1;
  const MF_DEVICE uint32_t* data = is_given ? b.state : b.next_state;
  const int64_t start =
      is_given ? offset_in(a.state, pass.head, row, 0) : next_state_row(a, pass.head, row);
  StateRow s = {};
  MF_UNROLL
  for (uint32_t turn = 0; turn < kMaxTurns; ++turn) {
    const uint32_t first = turn * kTurn + column;
    if (turn < options.turns && exists && first < a.key_size) {
      s.turns[turn] = unpack<Float32>(
          load<Float32>(data + start + first * stride, stride, a.key_size - first, options.access));
    }
  }
  return s;
}

// The next rows are on their way while these are worked on.
template <typename T>
MF_FUNC void update_state(
    Buffers<T> b, const MF_CONSTANT Args& a, Options options, Pass pass, uint32_t tid, StateRow s) {
  const uint32_t column = tid % kRowLanes * 4;
  MF_NO_UNROLL
  for (uint32_t first = 0; first < a.value_size; first += kMaxThreads / kRowLanes) {
    const uint32_t row = first + tid / kRowLanes;
    const StateRow next = load_row<T>(b, a, options, pass, row + kMaxThreads / kRowLanes, column);
    MF_NO_UNROLL
    for (uint32_t t = 0; t < pass.count; ++t) {
      if (!is_masked<T>(b, a, pass.head, pass.first + t)) {
        MF_SHARED float* own = pass.memory + t * pass.layout.size;
        const float y = recur(s, own, pass.layout, options, smaller(row, a.value_size - 1), column);
        if (column == 0 && row < a.value_size) {
          own[pass.layout.result + row] = y;
        }
      }
    }
    MF_UNROLL
    for (uint32_t turn = 0; turn < kMaxTurns; ++turn) {
      const uint32_t i = turn * kTurn + column;
      if (turn < options.turns && row < a.value_size && i < a.key_size) {
        MF_DEVICE uint32_t* to = b.next_state + next_state_row(a, pass.head, row) + i;
        store<Float32>(to, 1, a.key_size - i, options.access, pack<Float32>(s.turns[turn]));
      }
    }
    s = next;
  }
}

// A SIMD group takes 32 features of a token, and works out that token's norm for itself.
template <typename T>
MF_FUNC void finish(Buffers<T> b, const MF_CONSTANT Args& a, Pass pass, uint32_t tid) {
  const uint32_t lane = tid % kSimdWidth;
  const uint32_t runs = (a.value_size + kSimdWidth - 1) / kSimdWidth;
  MF_NO_UNROLL
  for (uint32_t item = tid / kSimdWidth; item < pass.count * runs; item += kSimdGroups) {
    const uint32_t token = pass.first + item / runs;
    const uint32_t feature = item % runs * kSimdWidth + lane;
    const uint32_t i = smaller(feature, a.value_size - 1);
    const MF_SHARED float* y = pass.memory + item / runs * pass.layout.size + pass.layout.result;
    float value = 0.0f;
    if (!is_masked<T>(b, a, pass.head, token)) {
      const float gain = output_gain<T>(b, a, pass.head, token, i);
      const float squares = squares_of(y, a.value_size, lane);
      value = y[i] * inverse_rms(squares, a.value_size, a.settings.norm_eps) * gain;
    }
    if (feature < a.value_size) {
      b.out[output_row(a, pass.head, token) + i] = rounded<T>(value);
    }
  }
}

// What `finish` reads is next written two barriers later, so a pass needs none at its end.
template <typename T>
MF_FUNC void step_thread(
    Buffers<T> b,
    const MF_CONSTANT Args& a,
    Options options,
    uint32_t group,
    uint32_t tid,
    MF_SHARED float* memory) {
  Pass pass = {head_of(a, group), layout_of(options.turns, a.value_size), 0, 0, memory};
  MF_NO_UNROLL
  for (; pass.first < a.tokens; pass.first += a.pass_tokens) {
    pass.count = smaller(a.pass_tokens, a.tokens - pass.first);
    const StateRow first = load_row<T>(b, a, options, pass, tid / kRowLanes, tid % kRowLanes * 4);
    prepare<T>(b, a, options, pass, tid);
    synchronize_threadgroup();
    normalize_keys(a, pass, tid);
    synchronize_threadgroup();
    update_state<T>(b, a, options, pass, tid, first);
    synchronize_threadgroup();
    finish<T>(b, a, pass, tid);
  }
}

}  // namespace delta
}  // namespace mlx_fused
