#pragma once

#include "ops/kernels/loops.h"

namespace soybean {

/// What a kernel of a scan, or of its gradient, computes from which operands:
///
///     q, k, v, decay, [beta], [segments]             -> o, states
///     q, k, v, decay, [beta], [segments], states, do -> dq, dk, dv, ddecay, [dbeta]
struct ScanKind {
  /// The positions in a chunk.
  int64_t chunk = 1;
  bool has_beta = false;
  bool has_segments = false;
  bool is_gradient = false;

  int forward_inputs() const { return 4 + (has_beta ? 1 : 0) + (has_segments ? 1 : 0); }
};

std::unique_ptr<Kernel> scan_kernel(const ScanKind& kind, const Tile& tile, Loops loops);
int64_t scan_workspace_on_gpu(const ScanKind& kind, const Tile& tile);

}  // namespace soybean
