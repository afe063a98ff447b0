// The Python bindings of copy_blocks, and of the gather, which only checks call in this way.
#include "csrc/core/binding.h"

#include "csrc/ops/blocks/gather.h"
#include "csrc/ops/blocks/primitive.h"
#include "csrc/paged/arguments.h"

namespace mlx_fused::blocks {
namespace {

nb::typed<nb::list, nb::any> bind_copy_blocks(Any pools, Any sources, Any targets, Any stream) {
  const PoolArguments read(kOp);
  const std::vector<Pool> listed = read.pools("pools", pools);
  Results out(copy_blocks(
      listed, read.array("sources", sources), read.array("targets", targets), read.stream(stream)));
  nb::list results;
  for (const Pool& pool : listed) {
    results.append(out.pool(pool.is_quantized()));
  }
  return results;
}

// `recent` is None, or a pool, its table, lengths and starts, and whether `pool` has the transform.
mx::array bind_gather(
    Any pool, int size, Any table, Any lengths, Any shifts, int columns, Any recent) {
  const PoolArguments read("gather");
  Source source = {read.pool("pool", pool)};
  std::optional<RecentIndices> indices;
  if (!recent.is_none()) {
    const auto part = [&](int i) { return &read.array("recent", recent[i]); };
    source.recent = part(0);
    indices = {*part(1), *part(2), *part(3)};
    source.has_hadamard = read.flag("recent", recent[4]);
  }
  auto which = std::make_shared<Columns>(
      read.array("table", table), read.array("lengths", lengths), read.array("shifts", shifts),
      columns, std::move(indices));
  return gather(source, size, std::move(which), mx::to_stream({}));
}

}  // namespace

void define_family(nb::module_& module) {
  define_op(module, kOp, bind_copy_blocks);
  define_op(module, "gather", bind_gather);
}

}  // namespace mlx_fused::blocks
