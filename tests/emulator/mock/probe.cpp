// Lets test_mock.py call the mock's encoder, with the kernel `read_memory` of arguments.metal.
#include "mlx/backend/metal/device.h"

namespace mx = mlx::core;

namespace {

mx::metal::CommandEncoder encoder;
MTL::Library library = {"probe", "read_memory", {}};
std::map<int, mx::array> arrays;
std::string answer;

}  // namespace

extern "C" {

// Its pages are never touched, so it may be large.
void probe_allocate(int id, int elements) {
  arrays.insert_or_assign(
      id, mx::array(mx::allocator::malloc(4ul * elements), {elements}, mx::float32));
}

size_t probe_set_pipeline() {
  MTL::ComputePipelineState* pipeline = mx::metal::Device().get_kernel("read_memory", &library);
  encoder.set_compute_pipeline_state(pipeline);
  encoder.set_bytes(0u, 1);
  encoder.set_threadgroup_memory_length(48, 0);
  return pipeline->staticThreadgroupMemoryLength();
}

void probe_set_buffer(int id, int index) {
  encoder.set_buffer(static_cast<const MTL::Buffer*>(arrays.at(id).buffer().ptr()), index);
}

void probe_set_output(int id, int index) { encoder.set_output_array(arrays.at(id), index); }

// Returns the line of the log, or the error.
const char* probe_dispatch() {
  try {
    emulator::log.str("");
    encoder.dispatch_threadgroups(MTL::Size(1, 2, 3), MTL::Size(4, 5, 6));
    encoder.set_threadgroup_memory_length(0, 0);
    answer = emulator::log.str();
  } catch (const std::runtime_error& error) {
    answer = error.what();
  }
  return answer.c_str();
}
}
