#pragma once

#include <vector>

#include "tiling/plan/split.h"

namespace soybean {

struct Hop {
  int from = 0;
  int to = 0;
  Box box;
};

/// Hops that can all travel at once.
using Round = std::vector<Hop>;

/// The way from a layout of partial sums to a layout of copies, derived from box intersections alone.
///
/// An element that s devices hold and d need is summed onto one owner and spread from there, for s + d - 2 hops if
/// a device both holds and needs it and one more if none does. No way takes fewer, and that is true of each cut and
/// those slower than it too: sums cross the fastest cut first, and copies cross it last.
struct Route {
  /// A receiver adds what it gets to its own partial sum.
  std::vector<Round> reduce;
  /// For each device, the boxes whose whole sum it has after `reduce`.
  std::vector<std::vector<Box>> owned;
  std::vector<Round> spread;
};

/// Both layouts must cover the tensor. Owners on all the sides of a cut divide a box by its `shares`.
Route find_route(const Layout& partials, const Layout& copies, const Cuts& cuts, const Shares& shares = {});

}  // namespace soybean
