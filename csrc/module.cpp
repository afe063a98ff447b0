// The private module mlx_fused._ext: the ops, and control of the back ends.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "csrc/accelerate/binding.h"
#include "csrc/backend/backend.h"
#include "csrc/backend/cpu.h"
#include "csrc/core/tuning.h"
#include "csrc/mlx_compat/graph.h"
#include "mlx_fused_families.h"  // Generated: MF_FOR_EACH_FAMILY.

namespace nb = nanobind;
using namespace mlx_fused;

#define MF_DECLARE_BINDING(family, unused) \
  namespace mlx_fused::family {            \
  void define_family(nb::module_& module); \
  }
MF_FOR_EACH_FAMILY(MF_DECLARE_BINDING, )
#define MF_DEFINE_BINDING(family, module) mlx_fused::family::define_family(module);

namespace {

mx::Device::DeviceType device_type(bool gpu) { return gpu ? mx::Device::gpu : mx::Device::cpu; }

void define_backends(nb::module_& module) {
  // Back ends are never destroyed: work that they queued may outlive the interpreter.
  nb::class_<Backend>(module, "Backend")
      .def_prop_ro("name", &Backend::name)
      .def_prop_ro("cores", &Backend::cores)
      .def("describe", &Backend::describe)
      .def("register_library", &Backend::register_library)
      .def("address", [](const Backend& backend, const mx::array& x) {
        if (x.size() == 0 || x.status() == mx::array::unscheduled) {
          throw std::invalid_argument("Only an evaluated array that is not empty has an address.");
        }
        return backend.address(x);
      });

  module.def(
      "load_backend", load_backend, nb::arg("library"), nb::arg("setting"),
      nb::arg("inner").none() = nb::none(), nb::rv_policy::reference);
  module.def(
      "create_metal_backend",
      []([[maybe_unused]] const std::string& shaders) -> Backend* {
#if defined(MLX_FUSED_METAL)
        return create_metal_backend(shaders.c_str());
#else
        throw std::runtime_error("it was built without Metal");
#endif
      },
      nb::rv_policy::reference);
  module.def(
      "backend_for", [](bool gpu) { return &backend_for(device_type(gpu)); },
      nb::rv_policy::reference);
  module.def(
      "set_backend",
      [](bool gpu, Backend* backend, const std::string& why_not) {
        set_backend(device_type(gpu), backend, why_not);
      },
      nb::arg(), nb::arg().none(), nb::arg());

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) {
      names.push_back(set.name);
    }
    return names;
  });
  module.def("use_instruction_set", use_instruction_set);
  module.def(
      "force_plans",
      [](uint32_t cores, bool split, uint32_t heads_per_thread, uint32_t most_spans,
         uint32_t most_workers) {
        tuning().cores = cores;
        tuning().split = split;
        tuning().heads_per_thread = heads_per_thread;
        tuning().most_spans = most_spans;
        tuning().most_workers = most_workers;
      },
      nb::kw_only(), nb::arg("cores") = 0, nb::arg("split") = false,
      nb::arg("heads_per_thread") = 0, nb::arg("most_spans") = 0, nb::arg("most_workers") = 0);
}

}  // namespace

NB_MODULE(_ext, module) {
  // False if MLX was built with a nanobind whose internals differ. No array can cross then.
  const bool shares_types = nb::type<mx::array>().is_valid();
  module.attr("shares_mlx_types") = shares_types;
  if (shares_types) {
    MF_FOR_EACH_FAMILY(MF_DEFINE_BINDING, module)
    define_backends(module);
    define_steps(module);
    define_paged_cache(module);
    define_replay(module);
    module.def("is_tracing", is_tracing);
  }
}
