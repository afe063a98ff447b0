// The Python binding of copy_blocks.
#include "csrc/core/binding.h"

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

}  // namespace

void define_family(nb::module_& module) { define_op(module, kOp, bind_copy_blocks); }

}  // namespace mlx_fused::blocks
