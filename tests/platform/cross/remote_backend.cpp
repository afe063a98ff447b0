// A CPU back end whose kernels run in another process, so that the usual cases can drive them.
#include <algorithm>
#include <vector>

#include "csrc/backend/backend.h"
#include "remote.h"

namespace mlx_fused {
namespace {

class Remote : public Backend {
 public:
  Remote(FILE* to, FILE* from) : to_(to), from_(from) {}

  const char* name() const override { return "remote"; }
  std::string describe() override { return "in another process"; }

  // A kernel has ended when its launch returns.
  void hold(const mx::array&, mx::Stream) override {}

  void launch(const Launch& launch, mx::Stream stream) override {
    mx::synchronize(stream);
    Request request = {};
    launch.kernel.copy(request.kernel, sizeof request.kernel - 1);
    request.type = launch.type;
    std::ranges::copy(launch.constants, reinterpret_cast<std::byte*>(request.constants));
    request.units = launch.work.units;
    request.args_size = uint32_t(launch.args.size());
    std::vector<char*> starts;
    std::vector<uint64_t> sizes;
    for (size_t i = 0; i < kRemoteBuffers; ++i) {
      const mx::array* x = i < launch.bindings.size() ? launch.bindings[i].array : nullptr;
      request.buffers[i] = {-1, 0};
      if (x) {
        char* start = const_cast<char*>(x->data<char>()) - x->offset();
        const size_t index = std::find(starts.begin(), starts.end(), start) - starts.begin();
        if (index == starts.size()) {
          starts.push_back(start);
          sizes.push_back(x->buffer_size());
        }
        request.buffers[i] = {int64_t(index), x->offset()};
      }
    }
    request.allocations = uint32_t(starts.size());

    bool alive =
        send(to_, &request, sizeof request) && send(to_, launch.args.data(), launch.args.size());
    for (size_t i = 0; i < starts.size(); ++i) {
      alive = alive && send(to_, &sizes[i], sizeof sizes[i]) && send(to_, starts[i], sizes[i]);
    }
    for (size_t i = 0; i < starts.size(); ++i) {
      alive = alive && receive(from_, starts[i], sizes[i]);
    }
    if (!alive) {
      throw std::runtime_error("The runner has died.");
    }
  }

 private:
  FILE* to_;
  FILE* from_;
};

}  // namespace

// `pipes` is two file descriptors: to the runner, and from it.
extern "C" Backend* mlx_fused_create_backend(const char* pipes, Backend*) {
  int to = -1;
  int from = -1;
  std::sscanf(pipes, "%d %d", &to, &from);
  return new Remote(fdopen(to, "w"), fdopen(from, "r"));
}

}  // namespace mlx_fused
