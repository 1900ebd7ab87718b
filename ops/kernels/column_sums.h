#pragma once

#include "engine/core/portable.h"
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

/// Sums the rows of a matrix on a GPU, in levels and without atomics, so that the bits never vary.
class ColumnSums {
 public:
  ColumnSums(int64_t rows, int64_t columns) : rows_(rows), columns_(columns) {}

  /// Each level is far smaller than the one before, so all fit in twice the first.
  int64_t workspace_bytes() const { return 2 * divide_up(rows_, kFanIn) * columns_ * kElementBytes; }

  void run(const float* matrix, float* sums, float* workspace, Stream& stream) const {
    for (int64_t rows = rows_; matrix != sums;) {
      const int64_t parts = divide_up(rows, kFanIn);
      float* level = parts == 1 ? sums : workspace;
      launch(ColumnSumBody{rows * columns_, parts * columns_}, {{matrix}, {level}}, parts * columns_, stream);
      matrix = level;
      workspace += parts * columns_;
      rows = parts;
    }
  }

 private:
  static constexpr int64_t kFanIn = 32;

  int64_t rows_;
  int64_t columns_;
};

}  // namespace soybean
