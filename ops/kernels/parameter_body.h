#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// Runs a body on a tile of its own for each row. The grid is as wide as the largest.
template <typename Body>
struct BatchBody {
  static constexpr bool kOneByOne = true;

  struct Part {
    Body body;
    Operands operands;
    int64_t elements;
  };

  /// The parts and the pass are both in the GPU's memory.
  const Part* parts;
  const PassState* pass;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Part& part = parts[at.row];
    if (at.column >= part.elements) return;
    Body body = part.body;
    prepare_body(body, pass);
    begin_row(body, 0, part.operands);
    body(At{part.operands, 0, at.column, at.column});
  }
};

}  // namespace soybean

/// Follows the body of a ParameterOp.
#define SOYBEAN_PARAMETER_BODY(...) \
  SOYBEAN_ELEMENTWISE(__VA_ARGS__); \
  SOYBEAN_ELEMENTWISE(BatchBody<__VA_ARGS__>)
