#pragma once

#include "engine/program/program.h"

namespace soybean {

/// Joins each kernel with the only one that reads its first output, where its op offers to (see Op::fused_with). The
/// tile between them is then never stored. It comes after planning, so a bias is fused only into a sum that is whole,
/// and before the memory plan. A kernel whose outputs nothing reads is dropped.
void fuse(DeviceProgram& program);

}  // namespace soybean
