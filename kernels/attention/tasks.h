// Divides a batch into tasks, for every back end. The host never waits for the lengths, so each
// worker reads them and finds its own tasks. The index arrays may hold anything.
//
// A column's bits depend only on its sequence's tiles and spans, and those on that sequence alone.
// How columns are grouped into tasks, and tasks dealt out to workers, changes nothing.
#pragma once

#include "kernels/attention/args.h"
#include "kernels/paged/address.h"

namespace mlx_fused {
namespace attention {

struct Range {
  uint32_t begin;
  uint32_t end;
};

MF_FUNC uint32_t clamped(int64_t x, uint32_t most) {
  return x < 0 ? 0 : x > int64_t(most) ? most : uint32_t(x);
}

// The rows of q fall into segments. Segment b + 1 is sequence b. The first and the last have the
// rows that belong to no sequence, and are taken as sequences without keys.
MF_FUNC uint32_t first_row_of(IndexBuffers b, const MF_CONSTANT Batch& a, uint32_t segment) {
  if (segment == 0 || segment > a.sequences + 1) {
    return segment == 0 ? 0 : a.tokens;
  }
  return a.cu_seqlens.type == kNoIndex
      ? segment - 1
      : clamped(read_index(b.cu_seqlens, a.cu_seqlens, segment - 1), a.tokens);
}

struct Sequence {
  uint32_t index;  // Past the last for rows that belong to none.
  uint32_t first_row;
  uint32_t queries;
  Range keys;        // From its start to its length.
  int64_t position;  // Of its first query.
  uint32_t least_end;
};

MF_FUNC Sequence read_sequence(IndexBuffers b, const MF_CONSTANT Batch& a, uint32_t segment) {
  Sequence sequence = {segment - 1, first_row_of(b, a, segment), 0, {0, 0}, 0, 0};
  int64_t length = 0;
  if (sequence.index < a.sequences) {
    length = a.kv_lens.type == kNoIndex ? a.known_lengths[sequence.index]
                                        : read_index(b.kv_lens, a.kv_lens, sequence.index);
    sequence.keys.begin = clamped(read_index(b.kv_starts, a.kv_starts, sequence.index), a.capacity);
    if (a.left_to_prior) {
      sequence.least_end = clamped(read_index(b.kv_ends, a.kv_ends, sequence.index), a.capacity);
    }
  }
  const uint32_t end_row = first_row_of(b, a, segment + 1);
  sequence.queries = end_row - smaller(sequence.first_row, end_row);
  sequence.keys.end = clamped(length, a.capacity);
  sequence.position = (length < 0 ? 0 : length) - larger(sequence.queries, 1);
  return sequence;
}

// The keys that a query sees, if they have blocks. The end may come before the beginning.
MF_FUNC Range seen_by(const MF_CONSTANT Batch& a, Sequence sequence, uint32_t query) {
  Range keys = sequence.keys;
  if (a.causal) {
    const int64_t end = sequence.position + query + 1;
    keys.begin = larger(keys.begin, end > a.window ? clamped(end - a.window, keys.end) : 0);
    keys.end = clamped(end, keys.end);
    keys.end -= smaller(a.left_to_prior, keys.end - smaller(sequence.least_end, keys.end));
  }
  return keys;
}

MF_FUNC uint32_t divide_up(uint32_t n, uint32_t d) { return (n + d - 1) / d; }

// At least one span, of which the first begins with the first key that any query sees.
struct Spans {
  uint32_t first_key;
  uint32_t keys;  // In each.
  uint32_t count;
};

// More queries make longer spans, so that the scratch memory does not grow with them.
MF_FUNC Spans spans_of(const MF_CONSTANT Args& a, Sequence sequence) {
  const uint32_t queries = sequence.queries;
  const uint32_t begin = seen_by(a.batch, sequence, 0).begin;
  const uint32_t tiles =
      divide_up(sequence.keys.end - smaller(begin, sequence.keys.end), kTileKeys);
  Spans spans = {begin, tiles * kTileKeys, 1};
  if (queries > 0 && queries <= kFewQueries &&
      tiles > larger(queries * kFewestTiles, kUnsplitTiles)) {
    uint32_t each = queries * a.splitting.stretch *
        smaller(larger(divide_up(tiles, a.splitting.usual_spans), kFewestTiles),
                a.splitting.usual_tiles);
    // The test spares a short sequence two divisions.
    if (tiles > a.splitting.usual_tiles * a.splitting.most_spans) {
      const uint32_t most =
          a.splitting.most_spans * kQueriesWithAllSpans / larger(queries, kQueriesWithAllSpans);
      each = larger(each, divide_up(tiles, most));
    }
    spans.keys = each * kTileKeys;
    spans.count = divide_up(tiles, each);
  }
  return spans;
}

MF_FUNC uint32_t mergers_for(uint32_t spans) {
  return smaller(divide_up(spans, kSpansAtOnce), kMergers);
}

// The slot of the first span of a sequence's first query. Its other spans follow, and then the
// other queries.
MF_FUNC uint32_t first_slot_of(const MF_CONSTANT Splitting& a, Sequence sequence) {
  return sequence.first_row * a.slots_per_token + sequence.index * a.slots_per_sequence;
}

MF_FUNC int64_t partial_offset(const MF_CONSTANT Args& a, uint32_t slot, uint32_t head) {
  return (int64_t(slot) * (a.kv_heads.value * a.group.value) + head) * a.splitting.pitch;
}

// Some columns of one KV head, over one span.
struct Task {
  Sequence sequence;
  uint32_t kv_head;
  Range columns;
  Range keys;  // It begins with a tile.
  uint32_t span;
  uint32_t spans;
};

MF_FUNC Task
make_task(const MF_CONSTANT Args& a, Sequence sequence, Spans spans, Range columns, uint32_t span) {
  const uint32_t begin = spans.first_key + span * spans.keys;
  const uint32_t first = seen_by(a.batch, sequence, divide(columns.begin, a.group)).begin;
  const uint32_t end = seen_by(a.batch, sequence, divide(columns.end - 1, a.group)).end;
  const uint32_t skipped = (larger(first, begin) - begin) / kTileKeys * kTileKeys;
  const Range keys = {begin + skipped, smaller(end, begin + spans.keys)};
  const Task task = {sequence, 0, columns, keys, span, spans.count};
  return task;
}

// A threadgroup, or a unit of the CPU's work.
struct Worker {
  uint32_t kv_head;
  uint32_t segment;
  uint32_t next;  // Its sequence's next task, or with prompts the next column of the whole batch.
  uint32_t end;   // With prompts, the end of its columns.
};

// Worker `number` of the `partition.workers * kv_heads` that a launch has for `sequence`, which is
// zero with prompts. Sequences past the last stand for the last segment and the first.
MF_FUNC Worker
find_worker(IndexBuffers b, const MF_CONSTANT Args& a, uint32_t number, uint32_t sequence) {
  const uint32_t rank = divide(number, a.kv_heads);
  const uint32_t kv_head = number - rank * a.kv_heads.value;
  if (!a.partition.prompts) {
    const Worker worker = {kv_head, sequence > a.batch.sequences ? 0 : sequence + 1, rank, 0};
    return worker;
  }
  // The last columns of a prompt see the most keys, so they start first.
  const uint32_t column = (a.partition.workers - 1 - rank) * a.partition.columns;
  const uint32_t row = divide(column, a.group);
  const uint32_t last = find_sequence(b.cu_seqlens, a.batch.cu_seqlens, a.batch.sequences + 1, row);
  const Worker worker = {
      kv_head, first_row_of(b, a.batch, last + 1) <= row ? last + 1 : 0, column,
      smaller(column + a.partition.columns, a.batch.tokens * a.group.value)};
  return worker;
}

// Returns false when the worker has no task left.
MF_FUNC bool next_task(
    MF_THREAD Task& task, MF_THREAD Worker& worker, IndexBuffers b, const MF_CONSTANT Args& a) {
  Sequence sequence;
  Range columns = {0, 0};
  do {
    if (a.partition.prompts && worker.next >= worker.end) {
      return false;
    }
    sequence = read_sequence(b, a.batch, worker.segment);
    if (a.partition.prompts) {
      const uint32_t first = sequence.first_row * a.group.value;
      const uint32_t end = smaller(first + sequence.queries * a.group.value, worker.end);
      columns.begin = worker.next - first;
      columns.end = end > worker.next ? end - first : columns.begin;
      worker.next = larger(worker.next, end);
      ++worker.segment;
    }
  } while (a.partition.prompts &&
           (sequence.queries <= kFewQueries || columns.begin == columns.end));

  const Spans spans = spans_of(a, sequence);
  uint32_t span = 0;
  if (!a.partition.prompts) {
    const bool is_taken = sequence.queries >= a.partition.fewest_queries &&
        sequence.queries <= a.partition.most_queries;
    const uint32_t all = is_taken ? sequence.queries * a.group.value : 0;
    const uint32_t column_groups =
        all > a.partition.columns ? divide_up(all, a.partition.columns) : 1;
    span = column_groups > 1 ? worker.next / column_groups : worker.next;
    if (all == 0 || span >= spans.count) {
      return false;
    }
    columns.begin = (worker.next - span * column_groups) * a.partition.columns;
    columns.end = smaller(columns.begin + a.partition.columns, all);
    worker.next += a.partition.workers;
  }
  task = make_task(a, sequence, spans, columns, span);
  task.kv_head = worker.kv_head;
  return true;
}

// Which query, and which query head, a column of a task is.
struct Column {
  uint32_t query;
  uint32_t head;
};

MF_FUNC Column column_of(const MF_CONSTANT Args& a, const MF_THREAD Task& task, uint32_t column) {
  const uint32_t query = divide(column, a.group);
  const Column result = {query, column + (task.kv_head - query) * a.group.value};
  return result;
}

// The index of a query's head in `lse`, and of its row in `out`.
MF_FUNC uint32_t output_row(const MF_CONSTANT Args& a, Sequence sequence, Column column) {
  return (sequence.first_row + column.query) * a.kv_heads.value * a.group.value + column.head;
}

MF_FUNC int64_t query_offset(const MF_CONSTANT QueryArgs& q, Sequence sequence, Column column) {
  return (sequence.first_row + column.query) * q.token + column.head * q.head;
}

MF_FUNC int64_t
partial_offset(const MF_CONSTANT Args& a, const MF_THREAD Task& task, Column column) {
  const uint32_t slot = first_slot_of(a.splitting, task.sequence) + column.query * task.spans;
  return partial_offset(a, slot + task.span, column.head);
}

// It leads nowhere unless the key is the task's and has a block.
MF_FUNC Lookup
look_up_key(IndexBuffers b, const MF_CONSTANT Args& a, const MF_THREAD Task& task, uint32_t key) {
  const uint32_t position = key < task.keys.end ? key : kNowhere;
  return look_up(a.batch.paging, b.block_table, task.sequence.index, position);
}

}  // namespace attention
}  // namespace mlx_fused
