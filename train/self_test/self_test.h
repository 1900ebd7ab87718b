#pragma once

#include <memory>

#include "train/devices.h"

namespace soybean {

/// The devices' back end. On GPUs it first holds our kernels against the CPU's, and each kind of transfer against its
/// known result, unless this build has passed that with these cards, this driver and these libraries before. It throws
/// RunError, with a report, on every rank if one finds a fault. All ranks call it at once.
///
/// SOYBEAN_SELF_TEST=always in the environment ignores earlier passes, and =never skips the test.
std::unique_ptr<Backend> make_tested_backend(const Devices& devices);

}  // namespace soybean
