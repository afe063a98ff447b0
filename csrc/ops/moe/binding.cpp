// The Python bindings of the epilogue.
#include "csrc/core/binding.h"

#include "csrc/core/arguments.h"
#include "csrc/ops/moe/ops.h"

namespace mlx_fused::moe {
namespace {

mx::array bind_silu_mul(Any gate, Any up, Any stream) {
  const Arguments read("silu_mul");
  return silu_mul(read.array("gate", gate), read.array("up", up), read.stream(stream));
}

mx::array bind_weighted_sum(Any experts, Any weights, Any residual, Any stream) {
  const Arguments read("weighted_sum");
  return weighted_sum(
      read.array("experts", experts), read.array("weights", weights),
      read.optional_array("residual", residual), read.stream(stream));
}

Tuple<mx::array, mx::array> bind_weighted_sum_rms_norm(
    Any experts, Any weights, Any residual, Any norm_weight, Any eps, Any stream) {
  const Arguments read("weighted_sum_rms_norm");
  Results out(weighted_sum_rms_norm(
      read.array("experts", experts), read.array("weights", weights),
      read.array("residual", residual), read.array("norm_weight", norm_weight),
      read.real("eps", eps), read.stream(stream)));
  return out.tuple({out.array(), out.array()});
}

Tuple<mx::array, mx::array> bind_add_rms_norm(
    Any x, Any residual, Any weight, Any eps, Any stream) {
  const Arguments read("add_rms_norm");
  Results out(add_rms_norm(
      read.array("x", x), read.array("residual", residual), read.array("weight", weight),
      read.real("eps", eps), read.stream(stream)));
  return out.tuple({out.array(), out.array()});
}

}  // namespace

void define_family(nb::module_& module) {
  define_op(module, "silu_mul", bind_silu_mul);
  define_op(module, "weighted_sum", bind_weighted_sum);
  define_op(module, "weighted_sum_rms_norm", bind_weighted_sum_rms_norm);
  define_op(module, "add_rms_norm", bind_add_rms_norm);
}

}  // namespace mlx_fused::moe
