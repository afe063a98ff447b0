// A step's graph, kept so that it can be built again on other arrays without Python.
#pragma once

#include "csrc/accelerate/replay/contents.h"

namespace mlx_fused {

class Tape {
 public:
  // Records how `outputs` come from the placeholders `inputs` and from the module's arrays. Input i
  // may later have any size along `free_axes[i]`, if that is not negative: only our own kernels
  // read the pools and the table. Refuses a graph that could not be right a second time.
  Tape(
      const Arrays& outputs,
      const Arrays& inputs,
      std::vector<int> free_axes,
      const Contents& module);

  // `module` has the fingerprint that it had. The outputs are pending.
  Arrays replay(const Arrays& inputs, const Contents& module) const;

  // Whether both compute the same from the same inputs.
  bool operator==(const Tape& other) const;

 private:
  struct Value {
    mx::Shape shape;
    mx::Dtype dtype;
    int pool = -1;  // Among its node's inputs, if it is that pool after a write.

    bool operator==(const Value&) const = default;
  };

  // An array is named by its kind, and its number among those.
  enum Kind : uint8_t { kInput, kWeight, kConstant, kMade };
  using Name = std::pair<Kind, uint32_t>;

  struct Node {
    std::shared_ptr<mx::Primitive> primitive;
    std::vector<Name> inputs;
    std::vector<Value> outputs;
  };

  std::vector<Value> inputs_;
  std::vector<int> free_axes_;
  Arrays constants_;
  std::vector<Node> nodes_;
  std::vector<Name> outputs_;
  // A fingerprint holds the ids of the weights. These keep those from being used again, and do not
  // keep the weights alive.
  std::vector<std::weak_ptr<void>> ids_;
};

}  // namespace mlx_fused
