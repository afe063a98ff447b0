// A hash map from the ids of arrays to numbers.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace mlx_fused {

// The rules fill one for every layer of every step. std::unordered_map would allocate for each
// entry, and this keeps them in one table.
class IdMap {
 public:
  // Null if the id has no number.
  const int* find(uintptr_t id) const {
    const Entry& entry = entries_[place_of(id)];
    return entry.id ? &entry.number : nullptr;
  }

  // Returns whether the id is new. If it is not, it keeps its number.
  bool add(uintptr_t id, int number) {
    Entry& entry = entries_[place_of(id)];
    if (entry.id) {
      return false;
    }
    entry = {id, number};
    if (2 * ++count_ > entries_.size()) {
      grow();
    }
    return true;
  }

  void set(uintptr_t id, int number) {
    if (!add(id, number)) {
      entries_[place_of(id)].number = number;
    }
  }

 private:
  struct Entry {
    uintptr_t id = 0;  // That of no array.
    int number = 0;
  };

  // That of the id's entry, or of the free one that it would take.
  size_t place_of(uintptr_t id) const {
    const size_t mask = entries_.size() - 1;
    size_t place = (id * 0x9e3779b97f4a7c15u >> 32) & mask;
    while (entries_[place].id && entries_[place].id != id) {
      place = (place + 1) & mask;
    }
    return place;
  }

  void grow() {
    for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(4 * entries_.size()))) {
      if (entry.id) {
        entries_[place_of(entry.id)] = entry;
      }
    }
  }

  std::vector<Entry> entries_ = std::vector<Entry>(64);  // A power of two.
  size_t count_ = 0;
};

}  // namespace mlx_fused
