// What comes before and after the recurrence, one number at a time, for every back end.
#pragma once

#include "kernels/common/activations.h"
#include "kernels/delta/args.h"

namespace mlx_fused {
namespace delta {

// A threadgroup's work, or a unit of the CPU's.
struct Head {
  uint32_t sequence;
  uint32_t value_head;
  uint32_t key_head;
  bool is_first;  // Among the value heads of its key head.
};

MF_FUNC Head head_of(const MF_CONSTANT Args& a, uint32_t number) {
  const uint32_t own = number % a.value_heads;
  const uint32_t share = a.value_heads / a.settings.key_heads;
  const Head head = {number / a.value_heads, own, own / share, own % share == 0};
  return head;
}

MF_FUNC int64_t offset_in(const MF_CONSTANT Operand& x, Head head, uint32_t token, uint32_t i) {
  return head.sequence * x.sequence + token * x.token + head.value_head * x.head + i * x.feature;
}

MF_FUNC float read_operand(
    const MF_DEVICE uint8_t* data,
    const MF_CONSTANT Operand& x,
    Head head,
    uint32_t token,
    uint32_t i) {
  return read_float(data, x.type, offset_in(x, head, token, i));
}

template <typename T>
MF_FUNC bool is_masked(Buffers<T> b, const MF_CONSTANT Args& a, Head head, uint32_t token) {
  return a.mask.type != kNoFloats && b.mask[offset_in(a.mask, head, token, 0)] == 0;
}

// The convolution sees the window and then the tokens that are not masked. So the window's places
// are the negative ones, and this finds the place before `place`.
template <typename T>
MF_FUNC int32_t place_before(Buffers<T> b, const MF_CONSTANT Args& a, Head head, int32_t place) {
  --place;
  while (place >= 0 && is_masked<T>(b, a, head, uint32_t(place))) {
    --place;
  }
  return place;
}

// The head's features of one Part, as channels of the convolution.
template <typename T>
struct Channels {
  const MF_DEVICE typename T::Bits* input;
  const MF_DEVICE typename T::Bits* window;
  const MF_DEVICE typename T::Bits* taps;
  MF_DEVICE typename T::Bits* next_window;
  uint32_t array;
  uint32_t first;
  uint32_t count;
};

template <typename T>
MF_FUNC Channels<T> channels_of(Buffers<T> b, const MF_CONSTANT Args& a, Head head, uint32_t part) {
  const uint32_t n = a.arrays == 1 ? 0 : part;
  const uint32_t count = part == kValues ? a.value_size : a.key_size;
  // A variable index would move the pointers out of a GPU's registers.
  const Channels<T> channels = {
      n == 0       ? b.inputs[0]
          : n == 1 ? b.inputs[1]
                   : b.inputs[2],
      n == 0       ? b.windows[0]
          : n == 1 ? b.windows[1]
                   : b.windows[2],
      n == 0       ? b.taps[0]
          : n == 1 ? b.taps[1]
                   : b.taps[2],
      n == 0       ? b.next_windows[0]
          : n == 1 ? b.next_windows[1]
                   : b.next_windows[2],
      n,
      a.first_channel[part] + (part == kValues ? head.value_head : head.key_head) * count,
      count};
  return channels;
}

// The bits of feature `i` at a place. A missing window holds zeros.
template <typename T>
MF_FUNC typename T::Bits sample(
    Channels<T> c,
    const MF_CONSTANT Args& a,
    Options options,
    Head head,
    int32_t place,
    uint32_t i) {
  const MF_CONSTANT Operand& x = place < 0 ? a.windows[c.array] : a.inputs[c.array];
  const uint32_t token = uint32_t(place) + (place < 0 ? options.taps - 1 : 0);
  const MF_DEVICE typename T::Bits* data = place < 0 ? c.window : c.input;
  return x.type == kNoFloats ? 0 : data[offset_in(x, head, token, c.first + i)];
}

// The convolution of feature `i` at a token, before its SiLU.
template <typename T>
MF_FUNC float convolve(
    Buffers<T> b,
    Channels<T> c,
    const MF_CONSTANT Args& a,
    Options options,
    Head head,
    uint32_t token,
    uint32_t i) {
  uint32_t samples[kMaxTaps];
  uint32_t taps[kMaxTaps];
  int32_t place = int32_t(token);
  MF_UNROLL
  for (uint32_t back = 0; back < kMaxTaps; ++back) {
    if (back < options.taps) {
      samples[back] = sample<T>(c, a, options, head, place, i);
      taps[back] = c.taps[offset_in(a.taps[c.array], head, options.taps - 1 - back, c.first + i)];
      place = place_before<T>(b, a, head, place);
    }
  }
  float sum = 0.0f;
  MF_UNROLL
  for (uint32_t back = 0; back < kMaxTaps; ++back) {
    if (back < options.taps) {
      sum += to_float(T(), samples[back]) * to_float(T(), taps[back]);
    }
  }
  return sum;
}

// Writes feature `i` of the next window. The first value head writes a key head's.
template <typename T>
MF_FUNC void shift_window(
    Buffers<T> b,
    Channels<T> c,
    const MF_CONSTANT Args& a,
    Options options,
    Head head,
    uint32_t i) {
  const uint32_t places = options.taps - 1;
  typename T::Bits samples[kMaxTaps - 1];
  int32_t place = int32_t(a.tokens);
  MF_UNROLL
  for (uint32_t back = 0; back < kMaxTaps - 1; ++back) {
    if (back < places) {
      place = place_before<T>(b, a, head, place);
      samples[back] = sample<T>(c, a, options, head, place, i);
    }
  }
  MF_UNROLL
  for (uint32_t back = 0; back < kMaxTaps - 1; ++back) {
    if (back < places) {
      const int64_t row = int64_t(head.sequence) * places + (places - 1 - back);
      c.next_window[row * a.channels[c.array] + c.first + i] = samples[back];
    }
  }
}

template <typename T>
MF_FUNC float decay_of(
    Buffers<T> b, const MF_CONSTANT Args& a, Head head, uint32_t token, uint32_t i) {
  const float rate = exponential(read_operand(b.a_log, a.a_log, head, 0, 0));
  const float step =
      read_operand(b.a, a.a, head, token, i) + read_operand(b.dt_bias, a.dt_bias, head, 0, i);
  return exponential(
      a.settings.has_lower_bound ? a.settings.lower_bound * sigmoid(rate * step)
                                 : -rate * softplus(step));
}

template <typename T>
MF_FUNC float beta_of(Buffers<T> b, const MF_CONSTANT Args& a, Head head, uint32_t token) {
  return a.settings.beta_scale * sigmoid(read_operand(b.b, a.b, head, token, 0));
}

// What a normalised feature of the result is multiplied by.
template <typename T>
MF_FUNC float output_gain(
    Buffers<T> b, const MF_CONSTANT Args& a, Head head, uint32_t token, uint32_t i) {
  const float z = read_operand(b.z, a.z, head, token, i);
  return read_operand(b.norm_weight, a.norm_weight, head, 0, i) *
      (a.settings.is_sigmoid_gate ? sigmoid(z) : silu<Scalar>(z));
}

MF_FUNC int64_t output_row(const MF_CONSTANT Args& a, Head head, uint32_t token) {
  const int64_t heads = (int64_t(head.sequence) * a.tokens + token) * a.value_heads;
  return (heads + head.value_head) * a.value_size;
}

MF_FUNC int64_t next_state_row(const MF_CONSTANT Args& a, Head head, uint32_t row) {
  const int64_t number = int64_t(head.sequence) * a.value_heads + head.value_head;
  return (number * a.value_size + row) * a.key_size;
}

}  // namespace delta
}  // namespace mlx_fused
