#pragma once

#include "engine/program/program.h"

namespace soybean {

/// A second base class for a forward op that could keep a value for its gradient, which otherwise computes that again;
/// and for that gradient's op. Their kernels take the value, in the tile's type, as one more output and one more input.
class KeepingOp {
 public:
  virtual ~KeepingOp() = default;
  virtual bool is_gradient() const = 0;
  /// The part of the value that a tile has.
  virtual Box keepable(const Tile& tile) const = 0;
};

/// Has all KeepingOps of a program that has its memory plan keep their values, unless its scratch memory would then
/// grow by more than `spare_bytes`. No plan counts on this.
void keep_in_spare_memory(DeviceProgram& program, int64_t spare_bytes);

}  // namespace soybean
