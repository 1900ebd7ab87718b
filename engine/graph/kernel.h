#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "engine/core/box.h"
#include "engine/core/element_type.h"
#include "engine/core/portable.h"

namespace soybean {

class Stream;

inline constexpr int kMaxOperands = 12;
/// An op that joins, cuts or sums any number of like tensors takes so many at once.
inline constexpr int kMaxParts = 8;

/// One device's part of an op: a box of each operand. Outputs are never empty. An input is empty only where a
/// window sees nothing but padding.
struct Tile {
  std::vector<Box> inputs;
  std::vector<Box> outputs;
  /// The whole tensors that the inputs are boxes of.
  std::vector<Shape> input_shapes;
  /// That of the operands whose type the signature leaves to the run (Signature::any_float).
  ElementType type = ElementType::Float32;
  /// The type of an input that is marked Signature::as_stored, where that is not `type`.
  std::optional<ElementType> stored = {};
};

/// The few numbers that change from step to step.
struct StepState {
  uint64_t seed = 0;
  /// From 1.
  int64_t step = 1;
  double lr = 0;
};

/// An optimizer's numbers for one parameter at one step. Every update reads them in this form, whether a recipe fixed
/// them or a front feeds them with each step.
struct UpdateSettings {
  float lr = 0;
  /// How often the parameter will have been updated.
  float step = 1;
  /// The decay that is added to the gradient, and AdamW's, which is not.
  float l2 = 0;
  float weight_decay = 0;
  /// The gradient's weight in the first moment, 1 - dampening or 1 - beta1; and its square's in the second, 1 - beta2.
  float gradient_weight = 1;
  float square_weight = 1;
  float eps = 0;
  float momentum = 0;
  /// 1 or 0.
  float nesterov = 0;
  /// What the gradient is multiplied by first.
  float gradient_scale = 1;
};

/// The most parameters that one step may feed settings for.
inline constexpr int kMostUpdateSettings = 4096;

/// All that a GPU's kernels need to know of a pass. They read it from the GPU's memory, so that a step can be replayed.
struct PassState {
  StepState step;
  int64_t first_sample = 0;
  /// Null unless the step's feed has any.
  const UpdateSettings* updates = nullptr;
};

/// Dense tiles in the device's memory.
struct Operands {
  std::array<const float*, kMaxOperands> inputs{};
  std::array<float*, kMaxOperands> outputs{};

  /// For an operand that the signature gives another type than float32.
  template <typename T>
  SOYBEAN_PORTABLE const T* input(int i) const {
    return reinterpret_cast<const T*>(inputs[i]);
  }
  template <typename T>
  SOYBEAN_PORTABLE T* output(int i) const {
    return reinterpret_cast<T*>(outputs[i]);
  }
  ConstElementPointer input(int i, ElementType type) const { return {input<std::byte>(i), type}; }
  ElementPointer output(int i, ElementType type) const { return {output<std::byte>(i), type}; }
};

struct KernelArgs : Operands {
  /// At least `workspace_bytes()`, with undefined contents.
  std::byte* workspace = nullptr;
  StepState state;
  Stream* stream = nullptr;
  /// Where this micro-batch starts in the step's whole batch. Boxes count their samples from there.
  int64_t first_sample = 0;
  /// On a GPU, `state` and `first_sample` in its own memory. Those above may be of the step that was recorded.
  const PassState* on_device = nullptr;
  /// On a CPU, as a PassState has them.
  const UpdateSettings* updates = nullptr;
};

/// An op prepared for one tile on one device. It is made on the worker's thread before the first step. `run` writes
/// every output element, allocates nothing of its own (a library that it calls may), and is never called twice
/// at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual int64_t workspace_bytes() const { return 0; }
  virtual void run(const KernelArgs& args) = 0;
};

}  // namespace soybean
