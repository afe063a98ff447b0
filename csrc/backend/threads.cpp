#include "csrc/backend/threads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace mlx_fused {
namespace {

// The kernels are bound by memory, which a few cores saturate.
constexpr uint32_t kThreadLimit = 16;

// Several ranges a thread even out slow cores and helpers that wake late.
constexpr uint32_t kRangesPerThread = 8;

struct Job {
  const std::function<void(uint32_t, uint32_t)>& body;
  const uint32_t count;
  const uint32_t step;
  std::atomic<uint32_t> next = 0;

  void work() {
    for (uint32_t begin; (begin = next.fetch_add(step)) < count;) {
      body(begin, std::min(begin + step, count));
    }
  }
};

// The caller works too, and waits only for helpers that joined. So a job ends even if none does:
// while they serve another stream, or after a fork.
class Helpers {
 public:
  void run(Job& job, uint32_t wanted) {
    std::unique_lock lock(mutex_);
    if (job_) {
      lock.unlock();
      return job.work();
    }
    for (; started_ < wanted; ++started_) {
      std::thread([this] { serve(); }).detach();
    }
    job_ = &job;
    seats_ = wanted;
    lock.unlock();
    for (uint32_t i = 0; i < wanted; ++i) {
      posted_.notify_one();
    }

    job.work();

    lock.lock();
    seats_ = 0;
    left_.wait(lock, [this] { return working_ == 0; });
    job_ = nullptr;
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      posted_.wait(lock, [this] { return seats_ > 0; });
      --seats_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--working_ == 0) {
        left_.notify_one();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  Job* job_ = nullptr;
  uint32_t started_ = 0;
  uint32_t seats_ = 0;
  uint32_t working_ = 0;
};

uint32_t usable_cores() {
#if defined(__linux__)
  if (cpu_set_t cores; sched_getaffinity(0, sizeof cores, &cores) == 0) {
    return CPU_COUNT(&cores);
  }
#endif
  return std::thread::hardware_concurrency();
}

}  // namespace

uint32_t max_threads() {
  static const uint32_t threads = std::clamp(usable_cores(), 1u, kThreadLimit);
  return threads;
}

void parallel_for(
    uint32_t count, uint32_t threads, const std::function<void(uint32_t, uint32_t)>& body) {
  threads = std::min({threads, count, max_threads()});
  if (threads <= 1) {
    return body(0, count);
  }
  // Never destroyed: its threads outlive static destructors.
  static Helpers& helpers = *new Helpers;
  Job job{body, count, std::max(count / (threads * kRangesPerThread), 1u)};
  helpers.run(job, threads - 1);
}

}  // namespace mlx_fused
