#pragma once

#include <string>
#include <vector>

#include "ops/kernels/form.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/mapping_body.h"

namespace soybean {

// The two ops behind broadcasting, transposing and reducing. Each is the other's gradient.

/// An element-wise op whose inputs have some of its output's indices, in any order.
struct Mapping {
  std::string name;
  Formula formula;
  std::vector<Indexed> inputs;
  Indexed output;
  /// The output's, if the inputs do not show it all.
  Shape shape = {};
};

/// An input that lacks an index is read as float32.
Tensor apply_mapping(const Mapping& mapping, const Tensors& inputs, Form form = {});

/// Combines x over the indices that `to` lacks, and multiplies a sum by `weight`. The result is float32.
Tensor reduce_to(const std::string& name, Tensor x, const Indexed& from, const Indexed& to,
                 Reduction reduction = Reduction::Sum, double weight = 1);

}  // namespace soybean
