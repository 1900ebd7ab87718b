#pragma once

#include <Eigen/Core>

#include "engine/core/box.h"

namespace soybean {

/// Eigen's views of tiles, for CPU kernels.
inline Eigen::Map<Eigen::ArrayXf> array(float* data, int64_t count) { return {data, count}; }
inline Eigen::Map<const Eigen::ArrayXf> array(const float* data, int64_t count) { return {data, count}; }
inline Eigen::Map<Eigen::ArrayXf> array(float* data, Range part) { return {data + part.begin, part.size()}; }
inline Eigen::Map<const Eigen::ArrayXf> array(const float* data, Range part) {
  return {data + part.begin, part.size()};
}

}  // namespace soybean
