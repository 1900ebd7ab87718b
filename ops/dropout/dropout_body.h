#pragma once

#include "engine/core/random.h"
#include "ops/kernels/permute_body.h"

namespace soybean {

/// x -> y
struct DropoutBody {
  /// In the row-major whole, where the tile starts at `first`.
  RowOffsets offsets;
  int64_t first = 0;
  /// The draws for each sample, which count from the start of the whole step's; 0 for a tensor that has no samples.
  int64_t sample_stride = 0;
  float p = 0;
  float scale = 1;
  uint64_t key = 0;
  Random random{0};
  int64_t start = 0;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    random = Random(pass.step.seed).fork(key).fork(pass.step.step);
    first += pass.first_sample * sample_stride;
  }

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { start = first + offsets.start_of(row); }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const typename At::Values x = at.load(0);
    // Arithmetic, since a branch on a random bit is mispredicted.
    return At::by_lane([&](int lane) {
      return x[lane] * scale *
             static_cast<float>(random.uniform(start + (at.column + lane) * offsets.column_stride()) >= p);
    });
  }
};

/// x, the number of each row in the whole -> y
struct DropoutOfRowsBody : DropoutBody {
  int64_t width = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    start = first + operands.input<int32_t>(1)[row] * width;
  }
};

/// A second base class for an op whose kernel is a DropoutBody.
class DropoutOp {
 public:
  virtual ~DropoutOp() = default;
  virtual DropoutBody body(const Tile& tile) const = 0;
};

SOYBEAN_ELEMENTWISE(DropoutBody);
SOYBEAN_ELEMENTWISE(DropoutOfRowsBody);

}  // namespace soybean
