#pragma once

#include <memory>

#include "ops/kernels/loops.h"

namespace soybean {

/// x, w, label -> lse, the label's score, and perhaps all the scores, chunk after chunk
std::unique_ptr<Kernel> head_kernel(const Tile& tile, Loops loops);

/// x, w, label, lse, the gradient of the label's score, and the scores if they were kept -> dx, dw, or the one of them
/// that is wanted
std::unique_ptr<Kernel> head_gradient_kernel(const Tile& tile, Loops loops, bool wants_dx, bool wants_dw);

/// The most that either takes.
int64_t head_workspace_on_gpu(const Tile& tile);

}  // namespace soybean
