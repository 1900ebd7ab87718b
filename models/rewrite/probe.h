#pragma once

#include <optional>
#include <vector>

#include "engine/graph/tensor.h"

namespace soybean {

// Exporters spell one formula in many ways, so formulas are known by what they make of some numbers.

struct Probe {
  std::vector<double> values;
  /// The dimension that any sums were over, which the values then lie along; otherwise -1.
  int dim = -1;
};

/// What `root` is where x has these values. Nothing unless only element-wise ops, single numbers and sums over one
/// dimension lead from x to it.
std::optional<Probe> probe(Tensor root, Tensor x, const std::vector<double>& values);

/// The tensors of its own shape from which alone such ops lead to `root`, the earliest first.
Tensors formula_sources(Tensor root);

/// The value of all of a constant's elements.
std::optional<double> uniform_value(Tensor x);

bool are_close(const std::vector<double>& found, const std::vector<double>& expected);

}  // namespace soybean
