#pragma once

// nvcc reads this file and those of the bodies, and cannot read every version of fmt: keep error.h out of them.
#include <stdexcept>

#include "engine/graph/kernel.h"

namespace soybean {

#ifdef SOYBEAN_WITH_CUDA
/// Queues `body(i, operands)` for each i below `count` on a GPU's stream. This is the only way that the project
/// launches a kernel. nvcc compiles it for each body listed in engine/device/cuda/bodies.h and
/// ops/kernels/cuda_bodies.h.
template <typename Body>
void launch(const Body& body, const Operands& operands, int64_t count, Stream& stream);
#else
template <typename Body>
void launch(const Body& /*body*/, const Operands& /*operands*/, int64_t /*count*/, Stream& /*stream*/) {
  throw std::logic_error("this build has no CUDA back end");
}
#endif

}  // namespace soybean

/// Compiles `launch` for a body. Use it inside namespace soybean, after a definition of `launch`.
#define SOYBEAN_LAUNCHABLE(Body) template void launch(const Body&, const Operands&, int64_t, Stream&)
