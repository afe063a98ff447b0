// One thread's share of a head: which features it owns, their angles, and their rotation.
#pragma once

#include "kernels/common/gpu/chunk.h"
#include "kernels/rope/angles.h"
#include "kernels/rope/locate.h"

namespace mlx_fused {
namespace rope {

// A head has three spans: the rotated features, those before them and those after. A lane owns two
// chunks of one span, placed so that both features of a pair belong to the same lane.
struct Lane {
  uint32_t first[2];  // The first feature of each chunk.
  uint32_t count[2];
  bool rotated;
};

template <typename T>
MF_FUNC uint32_t lanes_for(uint32_t features) {
  return (features + 2 * T::kWidth - 1) / (2 * T::kWidth);
}

template <typename T>
MF_FUNC Lane lane_of(const MF_CONSTANT Part& part, bool traditional, uint32_t index) {
  uint32_t begin = part.start;
  uint32_t size = part.dims;
  Lane lane;
  lane.rotated = index < lanes_for<T>(size);
  if (!lane.rotated) {
    index -= lanes_for<T>(size);
    const bool before = index < lanes_for<T>(part.start);
    index -= before ? 0 : lanes_for<T>(part.start);
    begin = before ? 0 : part.start + part.dims;
    size = before ? part.start : part.size - begin;
  }
  const uint32_t gap = lane.rotated && !traditional ? size / 2 : lanes_for<T>(size) * T::kWidth;
  const uint32_t at = index * T::kWidth;
  lane.first[0] = begin + at;
  lane.first[1] = begin + at + gap;
  lane.count[0] = smaller(T::kWidth, smaller(gap, size) - at);
  lane.count[1] = smaller(T::kWidth, size - smaller(size, at + gap));
  return lane;
}

template <typename T>
struct LaneAngles {
  float cos[T::kWidth];
  float sin[T::kWidth];
};

// Pair `i` of a lane. Its pairs are two runs, which follow one another unless pairs are adjacent
// features. The last of them may lie past the head's own, in the padding of a table.
template <typename T>
MF_FUNC uint32_t
first_pair_of(const MF_CONSTANT Part& part, Options options, Lane lane, uint32_t run) {
  return options.traditional ? (lane.first[run] - part.start) / 2
                             : lane.first[0] - part.start + run * T::kWidth / 2;
}

template <typename T>
MF_FUNC uint32_t pair_of(const MF_CONSTANT Part& part, Options options, Lane lane, uint32_t i) {
  const uint32_t first = first_pair_of<T>(part, options, lane, 2 * i / T::kWidth);
  return smaller(first + i % (T::kWidth / 2), part.dims / 2 - 1);
}

// The turns of a lane's pairs, or with kFreqs the bits of their divisors.
template <typename T>
struct LaneRates {
  uint64_t of[T::kWidth];
};

// They do not depend on the position, so they can be on their way while that is read.
template <typename T>
MF_FUNC LaneRates<T> fetch_rates(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    const MF_CONSTANT Part& part,
    Options options,
    Lane lane) {
  const uint32_t width = T::kWidth;
  LaneRates<T> rates = {};
  if (options.angles == kFreqs) {
    MF_UNROLL
    for (uint32_t i = 0; i < width; ++i) {
      const int64_t at = pair_of<T>(part, options, lane, i) * a.angle.freq_stride;
      rates.of[i] = ((const MF_DEVICE uint32_t*)b.angles)[at];
    }
  } else if (options.angles != kTable) {
    MF_UNROLL
    for (uint32_t i = 0; i < width; ++i) {
      const uint32_t first = first_pair_of<T>(part, options, lane, 2 * i / width);
      rates.of[i] = ((const MF_DEVICE uint64_t*)b.angles + first)[i % (width / 2)];
    }
  }
  return rates;
}

// Each source fills all of a lane's pairs in a loop of its own, so that their loads overlap.
template <typename T>
MF_FUNC LaneAngles<T> angles_of(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    const MF_CONSTANT Part& part,
    Options options,
    Lane lane,
    const MF_THREAD LaneRates<T>& rates,
    uint32_t token,
    int64_t position) {
  const uint32_t width = T::kWidth;
  const uint32_t pairs = part.dims / 2;
  Angle<Scalar> angle[width];
  if (options.angles == kTable) {
    MF_UNROLL
    for (uint32_t i = 0; i < width; ++i) {
      const uint32_t pair = pair_of<T>(part, options, lane, i);
      angle[i] = look_up_angle(b.angles, a.angle, pairs, pair, position);
    }
  } else if (options.angles == kFreqs) {
    MF_UNROLL
    for (uint32_t i = 0; i < width; ++i) {
      const float freq = Scalar::as_float(uint32_t(rates.of[i]));
      angle[i] = angle_of<Scalar>(phase_of(turns_of(freq, a.angle), position));
      angle[i].cos = is_usable_freq(freq) ? angle[i].cos : Scalar::nan();
    }
  } else {
    uint32_t phase[width];
    if (options.angles == kTurnsAxes) {
      const MF_DEVICE uint8_t* axes = b.angles + sizeof(uint64_t) * (pairs + kPairPadding);
      int64_t at[width];
      MF_UNROLL
      for (uint32_t i = 0; i < width; ++i) {
        const uint32_t first = first_pair_of<T>(part, options, lane, 2 * i / width);
        const uint32_t axis = (axes + first)[i % (width / 2)];
        at[i] = index_offset(a.locate.positions, token, axis);
      }
      MF_UNROLL
      for (uint32_t i = 0; i < width; ++i) {
        phase[i] =
            phase_of(rates.of[i], read_index_at(b.indices.positions, a.locate.positions, at[i]));
      }
    } else {
      MF_UNROLL
      for (uint32_t i = 0; i < width; ++i) {
        phase[i] = phase_of(rates.of[i], position);
      }
    }
    MF_UNROLL
    for (uint32_t i = 0; i < width; ++i) {
      angle[i] = angle_of<Scalar>(phase[i]);
    }
  }

  LaneAngles<T> angles;
  MF_UNROLL
  for (uint32_t i = 0; i < width; ++i) {
    angles.cos[i] = angle[i].cos * a.angle.cos_factor;
    angles.sin[i] = angle[i].sin * a.angle.sin_factor;
  }
  return angles;
}

MF_FUNC void rotate_pair(MF_THREAD float& x, MF_THREAD float& y, float cos, float sin) {
  const float first = turn<Scalar>(x, y, cos, -sin);
  y = turn<Scalar>(y, x, cos, sin);
  x = first;
}

template <typename T>
MF_FUNC void rotate_lane(
    MF_THREAD Values<T>& low,
    MF_THREAD Values<T>& high,
    const MF_THREAD LaneAngles<T>& angles,
    bool traditional) {
  const uint32_t middle = T::kWidth / 2;
  if (traditional) {
    MF_UNROLL
    for (uint32_t i = 0; i < middle; ++i) {
      const uint32_t j = middle + i;
      rotate_pair(low.at[2 * i], low.at[2 * i + 1], angles.cos[i], angles.sin[i]);
      rotate_pair(high.at[2 * i], high.at[2 * i + 1], angles.cos[j], angles.sin[j]);
    }
  } else {
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      rotate_pair(low.at[i], high.at[i], angles.cos[i], angles.sin[i]);
    }
  }
}

}  // namespace rope
}  // namespace mlx_fused
