#pragma once

#include "ops/kernels/column_sums_body.h"

namespace soybean {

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
