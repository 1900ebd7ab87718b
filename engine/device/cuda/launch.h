#pragma once

// nvcc reads this file and those of the bodies, and cannot read every version of fmt: keep error.h out of them.
#include <stdexcept>

#include "engine/graph/kernel.h"

namespace soybean {

#ifdef SOYBEAN_WITH_CUDA
/// Queues `body(i, operands)` for each i below `count` on a GPU's stream. This is the only way that the project
/// launches a kernel. nvcc compiles it for each body that is declared SOYBEAN_LAUNCHABLE.
template <typename Body>
void launch(const Body& body, const Operands& operands, int64_t count, Stream& stream);
#else
template <typename Body>
void launch(const Body& /*body*/, const Operands& /*operands*/, int64_t /*count*/, Stream& /*stream*/) {
  throw std::logic_error("this build has no CUDA back end");
}
#endif

}  // namespace soybean

/// Follows each body in its `*_body.h`, inside namespace soybean. The one file that defines `launch` includes all of
/// those, and compiles it for each body; anywhere else this does nothing.
#ifdef SOYBEAN_COMPILES_LAUNCHES
#define SOYBEAN_LAUNCHABLE(...) template void launch(const __VA_ARGS__&, const Operands&, int64_t, Stream&)
#else
#define SOYBEAN_LAUNCHABLE(...) static_assert(true)
#endif
