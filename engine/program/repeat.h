#pragma once

#include <optional>

#include "engine/program/program.h"

namespace soybean {

/// A second base class for an element-wise op whose first output takes about as long to compute as to read from memory.
class RepeatableOp {
 public:
  virtual ~RepeatableOp() = default;
  /// A kernel that gives just the first output of `own` again, from that one's inputs or other outputs.
  virtual std::optional<Compute> repeated(const Compute& own) const { return own; }
};

/// Has the backward pass, which starts at instruction `backward`, compute such a value again instead of keeping it.
/// That is done where its sources are kept anyway, and its readers have too little arithmetic to hide reading it, as
/// the gradients of LoRA's factors do. It comes before `fuse`, which joins most of the new kernels to their readers.
void repeat_cheap_kernels(DeviceProgram& program, int backward);

}  // namespace soybean
