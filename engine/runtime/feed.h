#pragma once

#include "engine/program/program.h"

namespace soybean {

/// The inputs of one step. Every worker's thread calls it at once.
class Feed {
 public:
  virtual ~Feed() = default;
  /// Writes the tile `input.box` of the tensor `input.name` to host memory.
  virtual void fill(const Placement& input, float* tile) const = 0;
};

}  // namespace soybean
