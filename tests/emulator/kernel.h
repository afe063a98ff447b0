// What a shader's generated table of kernels and the runtime know of each other.
// It includes nothing, so that the table compiles at once.
#pragma once

namespace emulator {

typedef unsigned uint3 __attribute__((ext_vector_type(3)));

// Named after Metal's attributes.
struct BuiltIns {
  uint3 thread_position_in_grid;
  uint3 thread_position_in_threadgroup;
  uint3 threadgroup_position_in_grid;
  uint3 threads_per_grid;
  uint3 threads_per_threadgroup;
  uint3 threadgroups_per_grid;
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned threads_per_simdgroup;
};

struct Dispatch;

struct Kernel {
  const char* name;
  unsigned declared_threadgroup_bytes;
  unsigned max_threads;
  // Sets the function constants, and fills `pointers` with the arguments that are not built in.
  void (*bind)(const Dispatch&, void** pointers);
  void (*run)(const BuiltIns&, void* const* pointers);
};

// Generated. The last has no name.
extern const Kernel kernels[];

// For `bind`. Each throws if the dispatch lacks what the kernel needs.
void read_constant(const Dispatch&, int index, const char* type, void* value, unsigned size);
void* buffer_argument(const Dispatch&, int index, bool present);
void* threadgroup_argument(const Dispatch&, int index, bool present);

// C++ cannot spell the address spaces in a kernel's type.
template <typename... Arguments>
void call(void (*entry)(), Arguments... arguments) {
  reinterpret_cast<void (*)(Arguments...)>(entry)(arguments...);
}

}  // namespace emulator
