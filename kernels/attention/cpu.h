// paged_attention on the CPU. It takes the same tasks as a GPU does, and widens each row of K and V
// once for all of a task's columns.
#pragma once

#include "kernels/attention/cpu_math.h"
#include "kernels/attention/softmax.h"
#include "kernels/attention/tasks.h"
#include "kernels/paged/cpu_hadamard.h"
#include "kernels/paged/cpu_read.h"

namespace mlx_fused::attention {
namespace {

using namespace cpu;

// Few enough rows of V to stay in the nearest cache beside the sums.
constexpr uint32_t kValuesAtOnce = 16;

// Few enough KV heads for a tile of their rows to stay in the second-level cache.
constexpr uint32_t kHeadsAtOnce = 8;

constexpr uint32_t blocks_for(uint32_t size) { return (size + kBlock - 1) / kBlock; }

template <typename T>
void write_sums(Row<T> row, const Block* sums, uint32_t size, float factor) {
  for_blocks(size, true, [&](uint32_t at, auto count) {
    row.store(at, count, sums[at / kBlock] * factor);
  });
}

template <typename T>
void add_sums(Block* sums, Row<T> others, uint32_t size, Rescales rescales) {
  for_blocks(size, true, [&](uint32_t at, auto count) {
    const Block own = sums[at / kBlock] * rescales.own;
    const Block other = others.load(at, count) * rescales.other;
    sums[at / kBlock] = {own.even + other.even, own.odd + other.odd};
  });
}

template <typename T>
void write_output(
    const Buffers<T>& b,
    const Args& a,
    Sequence sequence,
    Column column,
    Softmax softmax,
    Block* sums) {
  const uint32_t row = output_row(a, sequence, column);
  if (a.batch.left_to_prior) {
    const Row<T> prior(b.prior + int64_t(row) * a.v_size, 1);
    add_sums(sums, prior, a.v_size, merge(softmax, softmax_of_prior(b.prior_lse[row])));
  }
  const bool has_sink = a.sinks.type != kNoWeights && sequence.index < a.batch.sequences;
  uint32_t sink[kBlock] = {};
  if (has_sink) {
    widen_weights<T>(sink, b.sinks, a.sinks, column.head * a.sinks.stride, 1);
  }
  const Ending ending = finish(softmax, has_sink, Scalar::as_float(sink[0]));
  write_sums(Row<T>(b.out + int64_t(row) * a.v_size, 1), sums, a.v_size, ending.factor);
  if (a.has_lse) {
    b.lse[row] = ending.lse;
  }
}

MF_FUNC Row<Float32> as_row(const float* data) {
  return {reinterpret_cast<const uint32_t*>(data), 1};
}

// Does tasks, one after another, in memory of its own. It does each for up to `most_heads`
// neighbouring KV heads at once, since their rows lie side by side in most pools.
template <typename T>
class Attender {
 public:
  Attender(const Buffers<T>& b, const Args& a, Options options, uint32_t most_heads)
      : b_(b),
        a_(a),
        capped_(options.capped),
        k_blocks_(blocks_for(a.k_size) + (a.has_qv ? blocks_for(a.v_size) : 0)),
        v_blocks_(blocks_for(a.v_size)),
        queries_(most_heads * a.partition.columns * k_blocks_),
        sums_(most_heads * a.partition.columns * v_blocks_),
        rows_(larger(2 * k_blocks_, kValuesAtOnce * v_blocks_)),
        scores_(most_heads * a.partition.columns * kTileKeys),
        softmax_(most_heads * a.partition.columns) {}

  // For `heads` KV heads, from the task's own on.
  void run(const Task& task, uint32_t heads) {
    begin(task, heads);
    Place places[2 * kTileKeys];  // Of this tile and the next.
    find_places(places + kTileKeys, task, task.keys.begin);
    Prefetcher<T> first = {keys_of(task.kv_head), heads, places + kTileKeys};
    for (uint32_t row = 0; row < heads * kTileKeys; ++row) {
      first.next();
    }
    for (uint32_t key = task.keys.begin; key < task.keys.end; key += kTileKeys) {
      std::memcpy(places, places + kTileKeys, kTileKeys * sizeof(Place));
      find_places(places + kTileKeys, task, key + kTileKeys);
      const uint32_t count = smaller(kTileKeys, task.keys.end - key);
      Prefetcher<T> values = {values_of(task.kv_head), heads, places};
      for (uint32_t head = 0; head < heads; ++head) {
        multiply_keys(task.kv_head + head, head * columns_, places, count, values);
      }
      weigh(task, heads, places, key);
      Prefetcher<T> keys = {keys_of(task.kv_head), heads, places + kTileKeys};
      for (uint32_t head = 0; head < heads; ++head) {
        add_values(values_of(task.kv_head + head), head * columns_, places, count, keys);
      }
    }
    write_results(task, heads);
  }

 private:
  HeadReader<T> keys_of(uint32_t head) const { return {b_.k_pool, a_.k_pool, head, a_.k_size}; }
  HeadReader<T> values_of(uint32_t head) const { return {b_.v_pool, a_.v_pool, head, a_.v_size}; }

  // The columns of each KV head follow those of the one before.
  Column column_at(const Task& task, uint32_t c) const {
    Column column = column_of(a_, task, task.columns.begin + c % columns_);
    column.head += c / columns_ * a_.group.value;
    return column;
  }

  void begin(const Task& task, uint32_t heads) {
    columns_ = task.columns.end - task.columns.begin;
    for (uint32_t c = 0; c < heads * columns_; ++c) {
      Block* to = &queries_[c * k_blocks_];
      const auto load = [&](const typename T::Bits* q, const QueryArgs& own, uint32_t size) {
        const Row<T> row(q + query_offset(own, task.sequence, column_at(task, c)), own.feature);
        for_blocks(size, row.stride == 1, [&](uint32_t at, auto count) {
          to[at / kBlock] = row.load(at, count);
        });
        to += blocks_for(size);
      };
      load(b_.q, a_.q, a_.k_size);
      if (a_.k_pool.has_hadamard) {
        hadamard_groups(&queries_[c * k_blocks_], a_.k_size, a_.k_pool.log2_group_size);
      }
      if (a_.has_qv) {
        load(b_.qv, a_.qv, a_.v_size);
      }
      softmax_[c] = {lowest_max(), 0.0f};
    }
    std::memset(sums_.data(), 0, heads * columns_ * v_blocks_ * sizeof(Block));
    std::memset(scores_.data(), 0, heads * columns_ * kTileKeys * sizeof(float));
  }

  void find_places(Place* places, const Task& task, uint32_t first) const {
    for (uint32_t k = 0; k < kTileKeys; ++k) {
      places[k] = place_of(a_.batch.paging, look_up_key(b_.indices, a_, task, first + k));
    }
  }

  void multiply_keys(
      uint32_t kv_head,
      uint32_t first_column,
      const Place* places,
      uint32_t count,
      Prefetcher<T>& ahead) {
    const HeadReader<T> keys = keys_of(kv_head), values = values_of(kv_head);
    const Block* queries = &queries_[first_column * k_blocks_];
    float* scores = &scores_[first_column * kTileKeys];
    for (uint32_t k = 0; k < count; k += 2) {
      for (uint32_t i = 0; i < 2; ++i) {
        ahead.next();
        keys.read_row(&rows_[i * k_blocks_], places[k + i]);
        if (a_.has_qv) {
          values.read_row(&rows_[i * k_blocks_ + keys.blocks()], places[k + i]);
        }
      }
      for_column_groups(columns_, [&](uint32_t c, auto group) {
        dot_with_two<decltype(group)::value>(
            scores + c * kTileKeys + k, kTileKeys, queries + c * k_blocks_, rows_.data(),
            k_blocks_);
      });
    }
  }

  // Turns the products of the tile at `first_key` into weights.
  void weigh(const Task& task, uint32_t heads, const Place* places, uint32_t first_key) {
    constexpr uint32_t kVectors = kTileKeys / kLanes;
    uint32_t keys[kTileKeys];
    for (uint32_t k = 0; k < kTileKeys; ++k) {
      keys[k] = places[k].block == kNowhere ? kNowhere : first_key + k;
    }
    for (uint32_t c = 0; c < heads * columns_; ++c) {
      const Range seen = seen_by(a_.batch, task.sequence, column_at(task, c).query);
      float* own = &scores_[c * kTileKeys];
      Floats scores[kVectors];
      Floats highest = Vector::splat(lowest_max());
      for (uint32_t i = 0; i < kVectors; ++i) {
        const Words key = read<Words>(keys + i * kLanes);
        const Floats scaled = read<Floats>(own + i * kLanes) * a_.scale;
        const Floats score = capped_ ? cpu::tanh(scaled) * a_.cap : scaled;
        const auto is_seen = (key >= seen.begin) & (key < seen.end);
        scores[i] = is_seen ? score : Vector::splat(hidden_score());
        highest = Vector::max(scores[i], highest);
      }
      const Softmax tile = {
          reduce(highest, [](Floats x, Floats y) { return Vector::max(x, y); }), 0};
      if (tile.running_max > softmax_[c].running_max) {
        const float rescale = merge(softmax_[c], tile).own;
        for (uint32_t i = c * v_blocks_; i < (c + 1) * v_blocks_; ++i) {
          sums_[i] = sums_[i] * rescale;
        }
      }
      Floats total = {};
      for (uint32_t i = 0; i < kVectors; ++i) {
        const Floats weights = power_of_two(scores[i] - softmax_[c].running_max);
        write(own + i * kLanes, weights);
        total += weights;
      }
      softmax_[c].total += sum_of(total);
    }
  }

  void add_values(
      const HeadReader<T>& values,
      uint32_t first_column,
      const Place* places,
      uint32_t count,
      Prefetcher<T>& ahead) {
    Block* sums = &sums_[first_column * v_blocks_];
    const float* weights = &scores_[first_column * kTileKeys];
    for (uint32_t first = 0; first < count; first += kValuesAtOnce) {
      for (uint32_t k = 0; k < kValuesAtOnce; ++k) {
        ahead.next();
        values.read_row(&rows_[k * v_blocks_], places[first + k]);
      }
      for_column_groups(columns_, [&](uint32_t c, auto group) {
        add_weighted<decltype(group)::value, kValuesAtOnce>(
            sums + c * v_blocks_, weights + c * kTileKeys + first, kTileKeys, rows_.data(),
            v_blocks_);
      });
    }
  }

  void write_results(const Task& task, uint32_t heads) const {
    for (uint32_t c = 0; c < heads * columns_; ++c) {
      const Column column = column_at(task, c);
      if (task.spans == 1) {
        write_output(b_, a_, task.sequence, column, softmax_[c], &sums_[c * v_blocks_]);
      } else {
        float* to = b_.partials + partial_offset(a_, task, column);
        write_sums(as_row(to), &sums_[c * v_blocks_], a_.v_size, 1.0f);
        write(to + a_.splitting.pitch - 4, softmax_[c]);
      }
    }
  }

  const Buffers<T>& b_;
  const Args& a_;
  const bool capped_;
  const uint32_t k_blocks_;  // With qv, a key's blocks are followed by those of its value.
  const uint32_t v_blocks_;
  uint32_t columns_ = 0;
  Scratch<Block> queries_;
  Scratch<Block> sums_;
  Scratch<Block> rows_;
  Scratch<float> scores_;  // For each column, a tile's products and then its weights.
  Scratch<Softmax> softmax_;
};

// A unit is a worker. Those that differ only in their KV head are neighbours.
template <typename T>
void attend(const Buffers<T>& b, const Args& a, Options options, uint32_t begin, uint32_t end) {
  const uint32_t most_heads = smaller(kCpuColumns / a.partition.columns, kHeadsAtOnce);
  Attender<T> attender(b, a, options, most_heads);
  const uint32_t workers = a.partition.workers * a.kv_heads.value;
  for (uint32_t unit = begin, heads; unit < end; unit += heads) {
    Worker worker = find_worker(b.indices, a, unit % workers, unit / workers);
    heads = smaller(smaller(a.kv_heads.value - worker.kv_head, end - unit), most_heads);
    for (Task task; next_task(task, worker, b.indices, a);) {
      attender.run(task, heads);
    }
  }
}

// A unit is a query head of a sequence.
template <typename T>
void merge_spans(const Buffers<T>& b, const Args& a, uint32_t begin, uint32_t end) {
  const uint32_t heads = a.kv_heads.value * a.group.value;
  const Scratch<Block> sums(blocks_for(a.v_size));
  for (uint32_t unit = begin; unit < end; ++unit) {
    const Sequence sequence = read_sequence(b.indices, a.batch, unit / heads + 1);
    const uint32_t spans = spans_of(a, sequence).count;
    uint32_t slot = first_slot_of(a.splitting, sequence);
    for (Column column = {0, unit % heads}; spans > 1 && column.query < sequence.queries;
         ++column.query) {
      Softmax softmax = {lowest_max(), 0.0f};
      std::memset(sums.data(), 0, blocks_for(a.v_size) * sizeof(Block));
      for (uint32_t span = 0; span < spans; ++span, ++slot) {
        const float* from = b.partials + partial_offset(a, slot, column.head);
        const Rescales rescales = merge(softmax, read<Softmax>(from + a.splitting.pitch - 4));
        add_sums(sums.data(), as_row(from), a.v_size, rescales);
      }
      write_output(b, a, sequence, column, softmax, sums.data());
    }
  }
}

}  // namespace
}  // namespace mlx_fused::attention
