#pragma once

#include <cstdint>

namespace soybean {

/// Equal runs of floats, evenly spaced in two arrays. They may be only a few floats long.
struct Runs {
  int64_t count = 0;
  int64_t length = 0;
  int64_t to_step = 0;
  int64_t from_step = 0;
};

/// With no `from`, it writes zeros.
void copy_runs(Runs runs, const float* from, float* to);
/// The runs of `to` may overlap.
void add_runs(Runs runs, const float* from, float* to);

}  // namespace soybean
