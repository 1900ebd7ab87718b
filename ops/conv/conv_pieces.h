#pragma once

#include <vector>

#include "ops/conv/conv_tile.h"

namespace soybean {

/// cuDNN's descriptors hold fewer elements than this.
inline constexpr int64_t kCudnnElementLimit = int64_t{1} << 31U;

/// One dimension of a tile for a library whose padding is the same at both ends. Where the tile's is not, as at the
/// edge of an image split by height, x is copied among `before` and `after` zeros that make up the difference.
struct EvenPadding {
  int64_t padding = 0;
  int64_t before = 0;
  int64_t after = 0;
  /// The extent of x with those zeros.
  int64_t extent = 0;

  explicit EvenPadding(const Sliding& axis);
};

/// A convolution's tile as calls that cuDNN accepts: evenly padded, and a few images at a time if it is huge.
struct ConvPieces {
  ConvTile tile;
  EvenPadding rows;
  EvenPadding columns;
  /// The images in each piece but perhaps the last.
  int64_t batch = 0;

  /// Throws InputError if even one image, or the filters, reach `element_limit`.
  ConvPieces(const ConvTile& conv, int64_t element_limit);

  bool copies_x() const { return rows.extent != tile.rows.inputs || columns.extent != tile.columns.inputs; }
  /// The distinct numbers of images in a piece.
  std::vector<int64_t> batches() const;
  /// x for `images` images, with its zeros; and the part of that which is x itself.
  Box padded_x(int64_t images) const;
  Box inner_x(int64_t images) const;
};

}  // namespace soybean
