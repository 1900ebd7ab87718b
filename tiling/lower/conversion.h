#pragma once

#include <vector>

#include "tiling/lower/draft.h"
#include "tiling/lower/resharder.h"

namespace soybean {

/// A tensor's tile on each device.
using Tiles = std::vector<TileAt>;

Layout layout_of(const Tiles& tiles);
/// Whether each device has the same elements in both, in whatever order.
bool same_elements(const Layout& a, const Layout& b);

/// Adds a buffer for each box that is not empty.
Tiles add_tiles(Draft& program, const std::string& name, Region region, const Layout& layout,
                ElementType type = ElementType::Float32);

/// Has each device copy its box of `layout` out of its own tile, as the transfer's type, unless that is the same box in
/// the same order and type.
Tiles copy_locally(Draft& program, const Transfer& transfer, const Tiles& source, const Layout& layout);

/// The source's tiles, converted to the transfer's type.
inline Tiles cast_locally(Draft& program, const Transfer& transfer, const Tiles& source) {
  return copy_locally(program, transfer, source, layout_of(source));
}

/// Adds the instructions that turn the partial sums `source` into copies laid out as `layout`, and returns the copies
/// as `type`. A device whose tile is right as it stands keeps it.
Tiles convert(Draft& program, const Transfer& transfer, const Tiles& source, const Layout& layout, ElementType type);

/// The two halves of a parameter's all-reduce, between which each device updates the slice that it owns.
class ShardedSum {
 public:
  /// The program's routes must outlive it.
  ShardedSum(const Draft& program, const Layout& parameter);

  /// A run of each device's tile of the parameter, or an empty box; together they cover it once.
  const Layout& slices() const { return slices_; }
  /// Whether the device shares its tile with others.
  bool is_shared(int device) const;

  /// Each device's slice, within its tile.
  Tiles slices_of(const Tiles& parameter) const;
  /// Adds up the gradient's partial sums into the slices.
  Tiles scatter(Draft& program, const Transfer& transfer, const Tiles& gradient) const;
  /// Copies each device's slice of the parameter to the others that hold it.
  void gather(Draft& program, const Transfer& transfer, const Tiles& parameter) const;

 private:
  Layout parameter_;
  const RoutePatterns& route_;
  Layout slices_;
};

}  // namespace soybean
