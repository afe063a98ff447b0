#include "csrc/ops/blocks/gather.h"

#include "csrc/core/checks.h"
#include "csrc/core/forward_only.h"
#include "csrc/core/planning.h"
#include "csrc/mlx_compat/graph.h"
#include "csrc/paged/checks.h"
#include "kernels/blocks/gather.h"

namespace mlx_fused::blocks {
namespace {

constexpr const char* kOp = "gather";

// Heads and sequences are sides of a grid, which CUDA keeps below 2^16.
constexpr int kMaxSide = 1 << 15;

static_assert(sizeof(GatherBuffers<Float32>) == kGatherBuffers * sizeof(void*));

Pool pool_in(const Arrays& inputs) {
  return inputs.size() > kScales ? Pool{&inputs[kRows], &inputs[kScales], &inputs[kBiases]}
                                 : Pool{&inputs[kRows]};
}

// Inputs: the call's arrays, in the order of GatherBuffer.
class GatherRows : public ForwardOnly<FusedPrimitive> {
 public:
  GatherRows(mx::Stream stream, std::shared_ptr<const Columns> columns, bool has_hadamard)
      : ForwardOnly(stream, kOp, "is for inference"),
        columns_(std::move(columns)),
        has_hadamard_(has_hadamard) {}

  DEFINE_NAME(GatherRows)

  Gathered reads(const Arrays& inputs) const {
    const mx::array* recent = inputs.size() > kRecentRows ? &inputs[kRecentRows] : nullptr;
    return {{pool_in(inputs), recent, has_hadamard_}, columns_.get()};
  }

 private:
  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    mx::array& dense = outputs[0];
    backend.allocate(dense, stream());
    if (dense.size() == 0) {
      return;
    }
    const Source source = reads(inputs);
    const Pool& pool = source.pool;
    const uint32_t sequences = dense.shape(0);
    GatherArgs args = {};
    args.heads = dense.shape(1);
    args.columns = dense.shape(2);
    args.size = dense.shape(3);
    args.chunks = divisor(ceil_div(args.size, width_of(dense)));
    args.pool = describe_pool(pool, false, args.size);
    args.paging = describe_paging(pool.rows->shape(0), pool.rows->shape(1), &inputs[kTable]);
    args.lengths = index_array(&inputs[kLengths]);
    args.shifts = index_array(&inputs[kShifts]);
    args.pool.has_hadamard = has_hadamard_;
    if (const mx::array* recent = source.recent) {
      args.recent = {
          describe_pool({recent}, false, args.size).rows,
          describe_paging(recent->shape(0), recent->shape(1), &inputs[kRecentTable]),
          index_array(&inputs[kRecentLengths]), index_array(&inputs[kRecentStarts])};
    }

    Alignment alignment(backend);
    alignment.add_rows(&dense);
    alignment.add_rows(pool.is_quantized() ? source.recent : pool.rows);
    const GatherOptions options = {alignment.access(), args.pool.bits};

    std::array<Binding, kGatherBuffers> bindings = {};
    for (size_t i = 0; i < inputs.size(); ++i) {
      bindings[i] = binding(&inputs[i], false, i >= kRows);
    }
    bindings[kDense] = binding(&dense, true);
    const uint32_t threadgroups = ceil_div(args.columns * args.chunks.value, kMaxThreads);
    backend.launch(
        {.family = "blocks",
         .kernel = "gather",
         .type = element_type_of(dense),
         .constants = constants_of(options),
         .args = bytes_of(args),
         .bindings = bindings,
         .grid = {{threadgroups, args.heads, sequences}, {kMaxThreads}},
         .work = {.units = sequences * args.columns, .bytes = 2 * dense.nbytes()}},
        stream());
  }

  std::shared_ptr<const Columns> columns_;
  bool has_hadamard_;
};

}  // namespace

Columns::Columns(
    mx::array table_,
    mx::array lengths_,
    mx::array shifts_,
    int count_,
    std::optional<RecentIndices> recent_)
    : table(std::move(table_)),
      lengths(std::move(lengths_)),
      shifts(std::move(shifts_)),
      count(count_),
      recent(std::move(recent_)) {
  check_ragged(kOp, "lengths", lengths, nullptr, &table);
  check_index_dtype(kOp, "shifts", shifts);
  check_shape(kOp, "shifts", shifts, lengths.shape(), "as lengths has");
  if (recent) {
    check_ragged(kOp, "recent lengths", recent->lengths, nullptr, &recent->table);
    check_shape(kOp, "recent lengths", recent->lengths, lengths.shape(), "as lengths has");
    check_index_dtype(kOp, "recent starts", recent->starts);
    check_shape(kOp, "recent starts", recent->starts, lengths.shape(), "as lengths has");
  }
}

mx::array gather(
    const Source& source, int size, std::shared_ptr<const Columns> columns, mx::Stream stream) {
  const Pool& pool = source.pool;
  const mx::array& rows = *pool.rows;
  const mx::array& typed = pool.is_quantized() ? *pool.scales : rows;
  const int heads = rows.ndim() == 4 ? rows.shape(2) : 0;
  check_floating(kOp, "pool", typed);
  check_pool(
      {kOp, false, false, rows, typed.dtype(), "pool"}, pool,
      {"pool", "pool's scales", "pool's biases"}, {heads, size, "with the head size"});
  const int sequences = columns->lengths.shape(0);
  mx::Shape shape = {sequences, heads, columns->count, size};
  if (std::max(sequences, heads) > kMaxSide || columns->count < 0 ||
      int64_t(columns->count) * std::max(sequences, size) > INT32_MAX) {
    refuse(
        kOp,
        "The result must have at most 2^15 sequences and heads, and fewer than 2^31 keys "
        "and elements in a head, but got shape ",
        shape);
  }
  Arrays inputs = {columns->table, columns->lengths, columns->shifts, rows};
  if (pool.is_quantized()) {
    inputs.insert(inputs.end(), {*pool.scales, *pool.biases});
  }
  if (const auto& recent = columns->recent) {
    if (!pool.is_quantized() || !source.recent) {
      refuse(kOp, "Recent indices need a quantized pool and a recent one");
    }
    constexpr const char* kName = "the recent pool";
    check_pool(
        {kOp, false, false, *source.recent, typed.dtype(), "pool"}, {source.recent},
        {kName, kName, kName}, {heads, size, "with the head size"});
    inputs.insert(inputs.end(), {recent->table, recent->lengths, recent->starts, *source.recent});
  }
  return mx::array(
      std::move(shape), typed.dtype(),
      std::make_shared<GatherRows>(stream, std::move(columns), source.has_hadamard),
      std::move(inputs));
}

std::optional<Gathered> Gathered::match(const mx::array& x) {
  const auto* node = is_pending(x) ? dynamic_cast<const GatherRows*>(&x.primitive()) : nullptr;
  return node ? std::optional(node->reads(x.inputs())) : std::nullopt;
}

}  // namespace mlx_fused::blocks
