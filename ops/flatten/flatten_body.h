#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// x[n, rows, columns] -> y[n, columns, rows]
struct TransposeBody {
  int64_t rows = 0;
  int64_t columns = 0;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const int64_t at = i % (rows * columns);
    t.outputs[0][i] = t.inputs[0][i - at + at % rows * columns + at / rows];
  }
};

SOYBEAN_LAUNCHABLE(TransposeBody);

}  // namespace soybean
