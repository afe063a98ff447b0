#include "csrc/paged/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "csrc/core/errors.h"

namespace mlx_fused {
namespace {

// A few milliseconds. Slices and transposes take a handful of steps.
constexpr int kSearchSteps = 1 << 20;

// Up to `count` steps of `stride` bytes.
struct Term {
  int64_t stride;
  int64_t count;
};

void add_terms(std::vector<Term>& terms, const mx::array& x) {
  for (size_t axis = 0; axis < x.ndim(); ++axis) {
    if (x.shape()[axis] > 1) {
      terms.push_back({std::abs(x.strides()[axis]) * int64_t(x.itemsize()), x.shape()[axis] - 1});
    }
  }
}

// Whether steps from `terms`, longest first and together `reach` long, can add up to `target`.
bool reachable(std::span<const Term> terms, int64_t reach, int64_t target, int& steps) {
  if (terms.empty()) {
    return target == 0;
  }
  const auto [stride, count] = terms.front();
  const int64_t rest = reach - stride * count;
  const int64_t fewest = target > rest ? (target - rest + stride - 1) / stride : 0;
  for (int64_t n = fewest; n <= std::min(count, target / stride); ++n) {
    if (--steps < 0 || reachable(terms.subspan(1), rest, target - n * stride, steps)) {
      return true;
    }
  }
  return false;
}

// The bytes that an array reaches.
struct Extent {
  const mx::array* array = nullptr;
  uintptr_t first = 0;
  uintptr_t last = 0;
};

Extent extent_of(const mx::array& x, const Backend& backend) {
  uintptr_t first = backend.address(x);
  uintptr_t last = first + x.itemsize() - 1;
  for (size_t axis = 0; axis < x.ndim(); ++axis) {
    const int64_t reach = x.strides()[axis] * (x.shape()[axis] - 1) * int64_t(x.itemsize());
    (reach < 0 ? first : last) += uintptr_t(reach);
  }
  return {&x, first, last};
}

// Elements are distinct if each axis steps over all that the shorter ones reach.
bool overlaps_itself(const mx::array& x) {
  if (x.flags().row_contiguous) {
    return false;
  }
  std::vector<Term> terms;
  add_terms(terms, x);
  std::sort(terms.begin(), terms.end(), [](Term a, Term b) { return a.stride < b.stride; });
  int64_t reach = 0;
  for (const Term& term : terms) {
    if (term.stride <= reach) {
      return true;
    }
    reach += term.stride * term.count;
  }
  return false;
}

// A shared byte is some steps up from a.first and some steps down from b.last.
bool overlap(const Extent& a, const Extent& b) {
  if (a.last < b.first || b.last < a.first) {
    return false;
  }
  std::vector<Term> all = {{1, int64_t(a.array->itemsize() + b.array->itemsize()) - 2}};
  add_terms(all, *a.array);
  add_terms(all, *b.array);
  std::sort(all.begin(), all.end(), [](Term x, Term y) { return x.stride > y.stride; });
  std::vector<Term> terms;
  int64_t reach = 0;
  for (const Term& term : all) {
    if (!terms.empty() && terms.back().stride == term.stride) {
      terms.back().count += term.count;
    } else if (term.stride > 0) {
      terms.push_back(term);
    }
    reach += term.stride * term.count;
  }
  int steps = kSearchSteps;
  return reachable(terms, reach, int64_t(b.last - a.first), steps);
}

}  // namespace

void check_disjoint(
    const char* op,
    std::span<const mx::array* const> arrays,
    size_t first_pool,
    const std::function<std::string(size_t)>& name_of,
    const Backend& backend) {
  mx::SmallVector<Extent, kMaxBindings> extents(arrays.size(), Extent());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!arrays[i] || arrays[i]->size() == 0) {
      continue;
    }
    extents[i] = extent_of(*arrays[i], backend);
    if (i < first_pool) {
      continue;
    }
    if (overlaps_itself(*arrays[i])) {
      refuse(
          op, name_of(i),
          " is written in place, so its elements must not overlap as those of a broadcast do, "
          "but got shape ",
          arrays[i]->shape(), " with strides ", arrays[i]->strides());
    }
    for (size_t other = 0; other < i; ++other) {
      if (extents[other].array && overlap(extents[i], extents[other])) {
        refuse(
            op, name_of(i),
            " is written in place, so it must not share memory with another argument, but it "
            "overlaps ",
            name_of(other));
      }
    }
  }
}

}  // namespace mlx_fused
