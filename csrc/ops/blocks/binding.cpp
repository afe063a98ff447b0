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

mx::array bind_gather(
    Any pool, int size, mx::array table, mx::array lengths, mx::array shifts, int columns) {
  return gather(
      PoolArguments("gather").pool("pool", pool), size,
      std::make_shared<Columns>(table, lengths, shifts, columns), mx::to_stream({}));
}

}  // namespace

void define_family(nb::module_& module) {
  define_op(module, kOp, bind_copy_blocks);
  module.def("gather", bind_gather);
}

}  // namespace mlx_fused::blocks
