#pragma once

#include <memory>

#include "engine/device/device.h"

namespace soybean {

/// A worker on `threads` of the host's cores. Kernels run on the calling thread, and transfers on a second one.
std::unique_ptr<Device> make_cpu_device(int threads);

/// Gives the calling thread `threads` threads for its loops, all flushing denormals, which are slow, to zero.
void prepare_cpu_thread(int threads);

}  // namespace soybean
