#pragma once

#include <string>

#include "engine/core/box.h"
#include "engine/core/element_type.h"

namespace soybean {

/// The inputs of one step. Every worker's thread calls it at once.
class Feed {
 public:
  virtual ~Feed() = default;
  /// Writes `box` of the input `name` to a tile in host memory. The box counts samples from the start of the whole
  /// batch, whichever micro-batch it is of.
  virtual void fill(const std::string& name, const Box& box, ElementPointer tile) const = 0;
};

}  // namespace soybean
