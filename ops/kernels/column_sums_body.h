#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// matrix[rows, columns] -> sums[parts, columns], where a part has every `parts`-th row.
struct ColumnSumBody {
  int64_t elements = 0;
  /// parts * columns
  int64_t step = 0;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    float sum = 0;
    for (int64_t at = i; at < elements; at += step) sum += t.inputs[0][at];
    t.outputs[0][i] = sum;
  }
};

SOYBEAN_LAUNCHABLE(ColumnSumBody);

}  // namespace soybean
