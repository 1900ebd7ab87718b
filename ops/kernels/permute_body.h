#pragma once

#include <span>

#include "engine/device/cuda/launch.h"

namespace soybean {

/// Where the rows of a tile start in another order of its elements, or in the whole tensor.
class RowOffsets {
 public:
  /// `sizes` are the tile's, from the outermost to that of its columns, and `strides` those of the other order.
  RowOffsets(std::span<const int64_t> sizes, std::span<const int64_t> strides)
      : levels_(static_cast<int>(std::max<size_t>(sizes.size(), 1)) - 1),
        column_stride_(strides.empty() ? 0 : strides.back()) {
    for (int level = 0; level < levels_; ++level) {
      sizes_[level] = Divisor(sizes[levels_ - 1 - level]);
      strides_[level] = strides[levels_ - 1 - level];
    }
  }

  SOYBEAN_PORTABLE int64_t start_of(uint32_t row) const {
    int64_t start = 0;
    SOYBEAN_UNROLL
    for (int level = 0; level < kMaxDims; ++level) {
      if (level < levels_) start += sizes_[level].divide(row) * strides_[level];
    }
    return start;
  }
  SOYBEAN_PORTABLE int64_t column_stride() const { return column_stride_; }

 private:
  int levels_;
  int64_t column_stride_;
  /// The sizes and strides of the levels, the innermost first.
  std::array<Divisor, kMaxDims> sizes_;
  std::array<int64_t, kMaxDims> strides_{};
};

/// x -> y, where `offsets` are those of y's elements in x.
struct PermuteBody {
  RowOffsets offsets;
  int64_t start = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { start = offsets.start_of(row); }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::by_lane([&](int lane) { return at.element(0, start + (at.column + lane) * offsets.column_stride()); });
  }
};

SOYBEAN_ELEMENTWISE(PermuteBody);

}  // namespace soybean
