#pragma once

#include <optional>
#include <vector>

#include "engine/graph/op.h"
#include "ops/conv/conv_tile.h"

namespace soybean {

/// One dimension of a mosaic: images laid end to end, so that a patch can span two and few are wasted on the edge of
/// a small image. Neighbours share the padding between them.
struct MosaicAxis {
  /// The inputs and outputs of one image, for the pass at hand: output p reads inputs p - lead and on.
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t lead = 0;
  int64_t images = 1;
  /// The distance from one image's start to the next's.
  int64_t period = 0;
  int64_t patches = 0;

  MosaicAxis() = default;
  MosaicAxis(const Sliding& axis, bool backwards, int64_t image_count, int64_t patch);
};

/// How a tile's convolution is cut up for Winograd's algorithm.
///
/// The gradient of x is itself a convolution, of dy with the filters turned around, so in that pass x and y swap roles
/// here. The gradient of the filters is the transpose of the forward pass.
struct WinogradPlan {
  ConvTile tile;
  /// Outputs on each side of a patch.
  int64_t patch = 0;
  MosaicAxis rows;
  MosaicAxis columns;
  /// The channels of one group that the pass reads through its windows, and that it gives each output pixel.
  int64_t reads = 0;
  int64_t gives = 0;
  /// Patches, and channels of `gives`, are taken in blocks that stay in the cache between transform and product.
  int64_t patch_blocks = 1;
  int64_t channel_blocks = 1;

  WinogradPlan(const ConvTile& conv, int64_t patch_size);

  int64_t patches() const { return rows.patches * columns.patches; }
  /// The matrix products that each block takes.
  int64_t points() const { return (patch + tile.rows.size - 1) * (patch + tile.rows.size - 1); }
  Work work() const;
};

/// The best patch size for a tile, by a rule that depends on its shape alone; nothing where Winograd's algorithm does
/// not apply or should be slower than a direct convolution.
std::optional<WinogradPlan> choose_winograd(const ConvTile& tile);

/// The patch sizes that there are kernels for: some for 3x3 and 5x5 windows with no stride or dilation, else none.
std::vector<int64_t> winograd_patches(const ConvTile& tile);

std::unique_ptr<Kernel> winograd_conv(const WinogradPlan& plan, const Chain& chain = {});

/// A large window with a stride, as a first layer has, is a small one with none over the image's phases as channels.
/// The first function plans that convolution, where it should be faster than a direct one. The second runs `tile` by
/// way of it.
std::optional<WinogradPlan> choose_winograd_by_phases(const ConvTile& tile);
std::unique_ptr<Kernel> winograd_conv_by_phases(const ConvTile& tile, const WinogradPlan& plan,
                                                const Chain& chain = {});

}  // namespace soybean
