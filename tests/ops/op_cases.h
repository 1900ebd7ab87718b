#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/graph/tensor.h"
#include "tests/ops/reference.h"

namespace soybean {

inline constexpr StepState kCaseState = {7, 3, 0};

/// One use of an op. It drives the checks of its values, its gradients and all its splits, on every back end.
struct OpCase {
  std::string name;
  std::vector<HostTensor> inputs;
  std::function<Tensor(const Tensors&)> build;
  std::function<reference::Array(const std::vector<reference::Array>&)> expected;
  /// How many of the first inputs have a gradient.
  size_t differentiable = inputs.size();
  /// How many of the last are int32.
  size_t whole_numbers = 0;
  /// That of the inputs, if they are not in `unmarked_order`.
  std::optional<StorageOrder> order = {};
};

std::vector<OpCase> op_cases();

void check_case(const OpCase& op, ElementType precision = ElementType::Float32);

}  // namespace soybean
