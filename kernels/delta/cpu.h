// The gated delta step on the CPU. A unit is one value head of one sequence, whose state stays in
// the core's cache from token to token.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/delta/gates.h"

namespace mlx_fused::delta {
namespace {

using namespace cpu;

// `x` is followed by zeros up to a whole vector.
float inverse_rms_of(const float* x, uint32_t size, float eps) {
  Floats sum = {};
  for (uint32_t i = 0; i < size; i += kLanes) {
    sum = multiply_add(read<Floats>(x + i), read<Floats>(x + i), sum);
  }
  return inverse_rms(sum_of(sum), size, eps);
}

// One token's numbers for one head. Each array is followed by zeros.
struct Token {
  float parts[kParts][kMaxValueSize];
  float decay[kMaxKeySize];
  float result[kMaxValueSize];
  float beta;
};

template <typename T>
void prepare(Token& own, const Buffers<T>& b, const Args& a, Options o, Head head, uint32_t token) {
  for (uint32_t part = 0; part < kParts; ++part) {
    const Channels<T> c = channels_of(b, a, head, part);
    float* x = own.parts[part];
    for (uint32_t i = 0; i < c.count; ++i) {
      x[i] = convolve(b, c, a, o, head, token, i);
    }
    for (uint32_t i = 0; i < c.count; i += kLanes) {
      write(x + i, silu<Vector>(read<Floats>(x + i)));
    }
    if (part != kValues) {
      const float factor = a.settings.gains[part] * inverse_rms_of(x, c.count, a.settings.qk_eps);
      for (uint32_t i = 0; i < c.count; ++i) {
        x[i] *= factor;
      }
    }
  }
  for (uint32_t i = 0; i < a.key_size; ++i) {
    own.decay[i] = i == 0 || o.has_feature_gates ? decay_of(b, a, head, token, i) : own.decay[0];
  }
  own.beta = beta_of(b, a, head, token);
}

// Takes a row of the state through one token, and returns its feature of the result.
float recur(uint32_t* row, uint32_t size, const Token& own, float value) {
  const float *query = own.parts[kQueries], *key = own.parts[kKeys];
  Floats known = {}, result = {};
  for (uint32_t i = 0; i < size; i += kLanes) {
    const Floats decayed = read<Floats>(row + i) * read<Floats>(own.decay + i);
    write(row + i, decayed);
    known = multiply_add(decayed, read<Floats>(key + i), known);
  }
  const Floats change = Vector::splat((value - sum_of(known)) * own.beta);
  for (uint32_t i = 0; i < size; i += kLanes) {
    const Floats changed = multiply_add(change, read<Floats>(key + i), read<Floats>(row + i));
    write(row + i, changed);
    result = multiply_add(changed, read<Floats>(query + i), result);
  }
  return sum_of(result);
}

template <typename T>
void step(const Buffers<T>& b, const Args& a, Options options, uint32_t begin, uint32_t end) {
  const uint32_t pitch = options.turns * kTurn;
  const Scratch<uint32_t> state(a.value_size * pitch);
  Token own = {};
  for (uint32_t unit = begin; unit < end; ++unit) {
    const Head head = head_of(a, unit);
    std::memset(state.data(), 0, a.value_size * pitch * sizeof(float));
    for (uint32_t row = 0; a.state.type != kNoFloats && row < a.value_size; ++row) {
      const uint32_t* given = b.state + offset_in(a.state, head, row, 0);
      copy(&state[row * pitch], 1, given, a.state.feature, a.key_size);
    }
    for (uint32_t token = 0; token < a.tokens; ++token) {
      typename T::Bits* out = b.out + output_row(a, head, token);
      if (is_masked(b, a, head, token)) {
        std::memset(out, 0, a.value_size * sizeof *out);
        continue;
      }
      prepare(own, b, a, options, head, token);
      for (uint32_t row = 0; row < a.value_size; ++row) {
        own.result[row] = recur(&state[row * pitch], a.key_size, own, own.parts[kValues][row]);
      }
      const float factor = inverse_rms_of(own.result, a.value_size, a.settings.norm_eps);
      for (uint32_t i = 0; i < a.value_size; ++i) {
        own.result[i] = own.result[i] * factor * output_gain(b, a, head, token, i);
      }
      narrow_row<T>(out, own.result, a.value_size);
    }
    for (uint32_t row = 0; row < a.value_size; ++row) {
      copy(b.next_state + next_state_row(a, head, row), 1, &state[row * pitch], 1, a.key_size);
    }
    for (uint32_t part = head.is_first ? kQueries : kValues; part < kParts; ++part) {
      const Channels<T> c = channels_of(b, a, head, part);
      for (uint32_t i = 0; i < c.count; ++i) {
        shift_window(b, c, a, options, head, i);
      }
    }
  }
}

}  // namespace
}  // namespace mlx_fused::delta
