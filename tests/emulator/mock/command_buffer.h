// Counts the command buffers that MLX would commit because they are full.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "mlx/array.h"

namespace emulator {

class CommandBuffer {
 public:
  // A buffer counts once, and in elements although MLX calls the limit megabytes.
  void add(const mlx::core::array& x) {
    const auto [entry, is_new] = seen_.try_emplace(x.buffer().ptr());
    // MLX keeps a buffer until its commands end. Here another may take its address before then.
    if (is_new || (entry->second && entry->second->expired())) {
      elements_ += x.data_size();
    }
    entry->second = x.data_shared_ptr();
  }

  void add_uncounted(const void* buffer) { seen_[buffer].reset(); }

  void add_temporary(const mlx::core::array& x) {
    std::erase_if(temporaries_, [](const auto& data) { return data.expired(); });
    temporaries_.emplace(x.data_shared_ptr());
  }

  bool is_temporary(const mlx::core::array& x) const {
    return temporaries_.contains(x.data_shared_ptr());
  }

  void end_dispatch() {
    if (++dispatches_ > kMaxDispatches || elements_ >> 20 > kMaxMebielements) {
      ++commits_;
      dispatches_ = elements_ = 0;
      seen_.clear();
    }
  }

  size_t commits() const { return commits_; }

 private:
  // The smallest of MLX's defaults.
  static constexpr size_t kMaxDispatches = 20;
  static constexpr size_t kMaxMebielements = 40;

  std::map<const void*, std::optional<std::weak_ptr<void>>> seen_;
  std::set<std::weak_ptr<void>, std::owner_less<>> temporaries_;
  size_t dispatches_ = 0;
  size_t elements_ = 0;
  size_t commits_ = 0;
};

}  // namespace emulator
