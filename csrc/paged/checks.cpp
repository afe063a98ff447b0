#include "csrc/paged/checks.h"

#include "csrc/core/checks.h"

namespace mlx_fused {
namespace {

void check_pool_rank(const PoolRules& rules, const mx::array& rows, const char* name) {
  const bool may_be_flat = rules.may_be_flat && !rules.heads_first;
  if (rows.ndim() != 3 || !may_be_flat) {
    check_rank(
        rules.op, name, rows, 4,
        rules.heads_first ? "[blocks, heads, block_size, head size] with layout HND"
            : may_be_flat ? "[slots, heads, head size] or [blocks, block_size, heads, head size]"
                          : "[blocks, block_size, heads, head size]");
  }
}

void check_quantized(const PoolRules& rules, const Pool& pool, const PoolNames& names, int size) {
  const mx::array& packed = *pool.rows;
  const mx::array& scales = *pool.scales;
  if (packed.dtype() != mx::uint32 || scales.dtype() == mx::uint8) {
    refuse(
        rules.op, names.rows, " must be ", kQuantizedFormats, ", but got ", packed.dtype(),
        " words and ", scales.dtype(), " scales");
  }
  mx::Shape shape = packed.shape();
  shape.back() = scales.ndim() > 0 ? scales.shape(-1) : 0;
  for (const auto& [name, x] :
       {std::pair(names.scales, pool.scales), {names.biases, pool.biases}}) {
    check_shape(rules.op, name, *x, shape, "a value for each group");
    check_dtype(rules.op, name, *x, rules.dtype_source, rules.dtype);
  }
  const double bits = 32.0 * packed.shape(-1) / size;
  const double group = double(size) / shape.back();
  if ((bits != 4 && bits != 8) || (group != 32 && group != 64 && group != 128)) {
    refuse(
        rules.op, names.rows, " must be ", kQuantizedFormats, ", but got shapes ", packed.shape(),
        " and ", scales.shape(), ", which for a head size of ", size, " mean ", bits,
        " bits and groups of ", group);
  }
}

}  // namespace

void check_pool(
    const PoolRules& rules,
    const Pool& pool,
    const PoolNames& names,
    const PoolContents& contents) {
  const mx::array& rows = *pool.rows;
  check_pool_rank(rules, rows, names.rows);
  const PoolAxes axes(rules.k_rows, rules.heads_first);
  if (int64_t(axes.blocks) * axes.block_size > INT32_MAX) {
    refuse(rules.op, names.rows, " must have fewer than 2^31 slots, but got shape ", rows.shape());
  }
  mx::Shape shape = rules.k_rows.shape();
  shape[axes.head] = contents.heads;
  shape.back() = pool.is_quantized() ? rows.shape(-1) : contents.head_size;
  check_shape(rules.op, names.rows, rows, shape, contents.why);
  if (pool.is_quantized()) {
    check_quantized(rules, pool, names, contents.head_size);
  } else {
    check_dtype(rules.op, names.rows, rows, rules.dtype_source, rules.dtype);
  }
}

void check_ragged(
    const char* op,
    const char* name,
    const mx::array& lengths,
    const mx::array* cu_seqlens,
    const mx::array* block_table) {
  check_index_dtype(op, name, lengths);
  check_rank(op, name, lengths, 1, "[sequences]");
  const int sequences = lengths.shape(0);
  if (cu_seqlens) {
    check_index_dtype(op, "cu_seqlens", *cu_seqlens);
    if (cu_seqlens->ndim() != 1 || cu_seqlens->shape(0) - 1 != sequences) {
      refuse(
          op, "cu_seqlens must have one element more than the ", sequences, " of ", name,
          ", but got shape ", cu_seqlens->shape());
    }
  }
  if (block_table) {
    check_index_dtype(op, "block_table", *block_table);
    if (block_table->ndim() != 2 || block_table->shape(0) != sequences) {
      refuse(
          op, "block_table must have shape [sequences, blocks], with the ", sequences,
          " sequences of ", name, ", but got ", block_table->shape());
    }
  }
}

}  // namespace mlx_fused
