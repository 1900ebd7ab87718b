#pragma once

#include <cstdint>

namespace soybean {

/// Every buffer starts at a multiple of this many bytes.
inline constexpr int64_t kAlignment = 256;

}  // namespace soybean
