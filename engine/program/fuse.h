#pragma once

#include <optional>

#include "engine/program/program.h"

namespace soybean {

/// A second base class for an op that can save work together with a neighbour in more ways than Op::fused_with has.
/// Each function is given two kernels, of which `later` reads an output of `earlier`, and either of which is this op's.
class JoiningOp {
 public:
  virtual ~JoiningOp() = default;

  /// One kernel that does both. It must write all that they do, except that if `later` is the `only_reader` of the
  /// outputs of `earlier`, it may leave those out.
  virtual std::optional<Compute> join(const Compute& /*earlier*/, const Compute& /*later*/,
                                      bool /*only_reader*/) const {
    return std::nullopt;
  }

  /// A kernel that does `later` from the inputs of `earlier`, which is dropped once nothing reads it.
  virtual std::optional<Compute> bypass(const Compute& /*earlier*/, const Compute& /*later*/) const {
    return std::nullopt;
  }
};

/// Drops each kernel whose outputs nothing reads. Joins each other one with the only reader of its first output, where
/// Op::fused_with allows, so that the tile between them is never stored. Then makes the changes that JoiningOps offer.
/// It comes after planning, so a bias is fused only into a sum that is whole, and before the memory plan.
void fuse(DeviceProgram& program);

}  // namespace soybean
