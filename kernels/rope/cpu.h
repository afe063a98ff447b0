// The RoPE family on the CPU: a token's angles once, then each of its heads.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/paged/cpu_write.h"
#include "kernels/rope/angles.h"
#include "kernels/rope/locate.h"

namespace mlx_fused::rope {
namespace {

using namespace cpu;

// The cos and sin of every pair of one token, and the rotation of a head by them.
class TokenAngles {
 public:
  TokenAngles(const RopeArgs& a, Options options, IndexBuffers indices, const uint8_t* source)
      : a_(a),
        options_(options),
        indices_(indices),
        source_(source),
        pairs_(a.parts[kPartK].dims / 2),
        padded_((pairs_ + kBlock - 1) / kBlock * kBlock),
        turns_(reinterpret_cast<const uint64_t*>(source)),
        derived_turns_(options.angles == kFreqs ? pairs_ : 0),
        phases_(padded_),
        cos_(padded_),
        sin_(padded_) {
    std::memset(phases_.data(), 0, padded_ * sizeof(uint32_t));
    if (options.angles == kFreqs) {
      for (uint32_t i = 0; i < pairs_; ++i) {
        derived_turns_[i] = turns_of(freq(i), a.angle);
      }
      turns_ = derived_turns_.data();
    }
  }

  void update(uint32_t token, int64_t position) {
    if (options_.angles == kTurnsAxes) {
      const uint8_t* axes = source_ + (pairs_ + kPairPadding) * sizeof(uint64_t);
      for (uint32_t i = 0; i < pairs_; ++i) {
        const int64_t own = read_index(indices_.positions, a_.locate.positions, token, axes[i]);
        phases_[i] = phase_of(turns_[i], own);
      }
    } else if (options_.angles != kTable) {
      for (uint32_t i = 0; i < pairs_; ++i) {
        phases_[i] = phase_of(turns_[i], position);
      }
    }

    for (uint32_t at = 0; at < padded_; at += kBlock) {
      const Angle<Vector> low = angles_from(at, position);
      const Angle<Vector> high = angles_from(at + kLanes, position);
      // Half-split pairs are met in blocks, so their angles are kept split by parity too.
      const Block cos = options_.traditional ? Block{low.cos, high.cos} : split(low.cos, high.cos);
      const Block sin = options_.traditional ? Block{low.sin, high.sin} : split(low.sin, high.sin);
      write(&cos_[at], cos * a_.angle.cos_factor);
      write(&sin_[at], sin * a_.angle.sin_factor);
    }
  }

  // Both rows begin at the first rotated feature.
  template <typename T, typename In>
  MF_FUNC void rotate(Row<T> out, In in) const {
    const bool contiguous = in.stride == 1 && out.stride == 1;
    const float* cos = cos_.data();
    const float* sin = sin_.data();
    const auto rotate_pairs = [=](Floats& x, Floats& y, uint32_t at) {
      const Floats c = read<Floats>(cos + at);
      const Floats s = read<Floats>(sin + at);
      const Floats first = turn<Vector>(x, y, c, -s);
      y = turn<Vector>(y, x, c, s);
      x = first;
    };
    if (options_.traditional) {
      for_blocks(2 * pairs_, contiguous, [=](uint32_t at, auto count) {
        Block x = in.load(at, count);
        rotate_pairs(x.even, x.odd, at / 2);
        out.store(at, count, x);
      });
      return;
    }
    const In in_high = in.from(pairs_);
    const Row<T> out_high = out.from(pairs_);
    for_blocks(pairs_, contiguous, [=](uint32_t at, auto count) {
      Block low = in.load(at, count);
      Block high = in_high.load(at, count);
      rotate_pairs(low.even, high.even, at);
      rotate_pairs(low.odd, high.odd, at + kLanes);
      out.store(at, count, low);
      out_high.store(at, count, high);
    });
  }

 private:
  float freq(uint32_t pair) const {
    return reinterpret_cast<const float*>(source_)[pair * a_.angle.freq_stride];
  }

  MF_FUNC Angle<Vector> angles_from(uint32_t first, int64_t position) const {
    Angle<Vector> angles = angle_of<Vector>(read<Words>(&phases_[first]));
    if (options_.angles != kTable && options_.angles != kFreqs) {
      return angles;
    }
    for (uint32_t i = 0; i < kLanes && first + i < pairs_; ++i) {
      if (options_.angles == kTable) {
        const Angle<Scalar> one = look_up_angle(source_, a_.angle, pairs_, first + i, position);
        angles.cos[i] = one.cos;
        angles.sin[i] = one.sin;
      } else if (!is_usable_freq(freq(first + i))) {
        angles.cos[i] = Scalar::nan();
      }
    }
    return angles;
  }

  const RopeArgs& a_;
  const Options options_;
  const IndexBuffers indices_;
  const uint8_t* const source_;
  const uint32_t pairs_;
  const uint32_t padded_;
  const uint64_t* turns_;
  Scratch<uint64_t> derived_turns_;
  Scratch<uint32_t> phases_;
  Scratch<float> cos_;
  Scratch<float> sin_;
};

// Rotates the rotated span of a head, and passes the rest through. `In` is a Row or a NormedRow.
template <typename T, typename In>
MF_FUNC void rotate_head(Row<T> out, In in, const Part& part, const TokenAngles& angles) {
  const uint32_t end = part.start + part.dims;
  copy_row(out, in, part.start);
  angles.rotate(out.from(part.start), in.from(part.start));
  copy_row(out.from(end), in.from(end), part.size - end);
}

template <typename T>
MF_FUNC Row<T> add_rows(Row<T> sum, Row<T> x, Row<T> y, uint32_t size) {
  for_blocks(size, x.stride == 1 && y.stride == 1, [=](uint32_t at, auto count) {
    const Block a = x.load(at, count), b = y.load(at, count);
    sum.store(at, count, {a.even + b.even, a.odd + b.odd});
  });
  return sum;
}

template <typename T>
void rotate_tokens(
    const RopeBuffers<T>& b, const RopeArgs& a, Options options, uint32_t begin, uint32_t end) {
  using Bits = typename T::Bits;
  const Bits* inputs[] = {b.q, b.k, b.v};
  const Bits* norms[] = {b.q_norm, b.k_norm};
  const Bits* biases[] = {b.q_bias, b.k_bias, b.v_bias};
  Bits* outputs[] = {b.q_out, b.k_out, nullptr};
  const PoolBuffers<T> pools[] = {{}, b.k_pool, b.v_pool};

  TokenAngles angles(a, options, b.indices, b.angles);
  const uint32_t size = options.norm || options.quantize ? a.parts[kPartK].size : 0;
  const Scratch<uint32_t> gains(2 * (size + kBlock));
  const Scratch<Bits> rotated(size), biased(options.norm ? larger(size, a.parts[kPartV].size) : 0);
  for (uint32_t which : {kPartQ, kPartK}) {
    widen_weights<T>(&gains[which * (size + kBlock)], norms[which], a.parts[which].norm, 0, size);
  }

  for (uint32_t token = begin; token < end; ++token) {
    const uint32_t sequence = divide(token, a.length);
    const uint32_t index = token - sequence * a.length.value;
    const auto [position, place] = locate(b.indices, a, options.locator, sequence, index);
    angles.update(index, position);

    for (uint32_t which = 0; which < kParts; ++which) {
      const Part& part = a.parts[which];
      const bool written = part.has_pool && place.block != kNowhere;
      Bits* recent = part.has_pool ? recent_row(b, a, which, sequence, index) : nullptr;
      if (!written && !part.has_out && !recent) {
        continue;
      }
      const Bits* first =
          inputs[which] + offset_of(a.sequences, which, sequence) + index * part.in_token;
      const int64_t out_at = sequence * part.out_sequence + index * part.out_token;
      for (uint32_t head = 0; head < part.heads; ++head) {
        Row<T> in(first + head * part.in_head, part.in_feature);
        if (part.bias.type != kNoWeights) {
          const Row<T> bias(biases[which], part.bias.stride);
          in = add_rows({biased.data(), 1}, in, bias.from(head * part.size), part.size);
        }
        const bool plain_pool = written && part.pool.bits == 0;
        const Row<T> slot(
            plain_pool ? pools[which].rows + row_offset(part.pool.rows, place, head) : nullptr,
            part.pool.rows.feature);

        // The finished head goes to its output if it has one, and from there to the pool.
        Row<T> done = in;
        if (which != kPartV) {
          done = part.has_out ? Row<T>(outputs[which] + out_at + head * part.out_head, 1)
              : plain_pool    ? slot
                              : Row<T>(rotated.data(), 1);
          if (part.norm.type == kNoWeights) {
            rotate_head(done, in, part, angles);
          } else {
            const uint32_t* weights = &gains[which * (size + kBlock)];
            rotate_head(done, NormedRow<T>::of(in, size, weights, a.norm_eps), part, angles);
          }
        }
        if (recent) {
          copy_row(Row<T>(recent + head * part.out_head, 1), done, part.size);
        }
        if (plain_pool) {
          copy_row(slot, done, part.size);
        } else if (written) {
          quantize_head(pools[which], part.pool, place, head, done, part.size);
        }
      }
    }
  }
}

}  // namespace
}  // namespace mlx_fused::rope
