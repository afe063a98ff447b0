// Runs the CPU kernels of another architecture, under qemu, for remote_backend.cpp.
#include <vector>

#include "csrc/backend/entries.h"
#include "remote.h"

using namespace mlx_fused;

constexpr const CpuEntry* kTables[] = MF_TABLES(baseline_entries);

int main() {
  for (Request request; receive(stdin, &request, sizeof request);) {
    std::vector<char> args(request.args_size);
    receive(stdin, args.data(), args.size());
    std::vector<std::vector<char>> allocations(request.allocations);
    for (std::vector<char>& bytes : allocations) {
      uint64_t size = 0;
      receive(stdin, &size, sizeof size);
      bytes.resize(size);
      receive(stdin, bytes.data(), size);
    }
    void* buffers[kRemoteBuffers] = {};
    for (size_t i = 0; i < kRemoteBuffers; ++i) {
      if (const auto [allocation, offset] = request.buffers[i]; allocation >= 0) {
        buffers[i] = allocations[allocation].data() + offset;
      }
    }

    // In two ranges, as two threads would run it.
    const CpuEntry& entry = find_entry(kTables, request.kernel);
    const CpuTask task = {request.type, buffers, args.data(), request.constants};
    entry.run(task, request.units / 2, request.units);
    entry.run(task, 0, request.units / 2);
    for (const std::vector<char>& bytes : allocations) {
      send(stdout, bytes.data(), bytes.size());
    }
  }
}
