#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/graph/kernel.h"
#include "engine/graph/tensor.h"

namespace soybean {

/// One worker's part of a foreign op, or of its gradient. The tiles are dense, row-major and float32.
struct ForeignCall {
  /// Null for an operand that is left out: a gradient that nothing gives, or that nothing wants.
  struct Operand {
    float* values = nullptr;
    Shape shape;
  };

  bool is_gradient = false;
  std::vector<Operand> inputs;
  /// The outputs, or in the gradient theirs, which are only read.
  std::vector<Operand> outputs;
  /// Only in the gradient.
  std::vector<Operand> input_gradients;
  /// Memory that the gradient finds as the forward call left it, though maybe at another address.
  Operand kept;
  /// Among those of the step's whole batch.
  Range samples;
  StepState state;
  /// The worker's GPU, on whose `stream` all work must be queued; or -1, and the threads that it may use.
  int gpu = -1;
  uintptr_t stream = 0;
  int threads = 1;
};

/// An op whose kernel is another library's.
struct Foreign {
  std::string name;
  /// The inputs whose first dimension is the samples. With none, the op runs whole on one device, as one sample.
  std::vector<bool> has_samples;
  /// These are for one sample.
  std::vector<Shape> outputs;
  int64_t kept_elements = 0;
  int64_t scratch_bytes = 0;
  double flops = 0;
  double gradient_flops = 0;
  /// Workers call it on their own threads, several at once.
  std::function<void(const ForeignCall&)> run;
};

/// Each output has the samples first. There may be 7 inputs and outputs together.
Tensors apply_foreign(const Tensors& inputs, Foreign foreign);

}  // namespace soybean
