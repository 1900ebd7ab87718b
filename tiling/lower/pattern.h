#pragma once

#include <map>
#include <optional>
#include <vector>

#include "engine/program/collective.h"
#include "tiling/lower/route.h"

namespace soybean {

using Boxes = std::vector<Box>;

int64_t volume(const Boxes& boxes);

/// One device's part in a round.
struct Pattern {
  /// The boxes to and from each peer, in an order that both ends share.
  std::map<int, Boxes> sends;
  std::map<int, Boxes> receives;

  /// Set where the device and its peers trade only with each other, evenly, as the collective does.
  std::optional<CollectiveKind> collective;
  /// The device and its peers, in rising order.
  std::vector<int> group;
};

/// For each device, its part in a round of `Route::reduce`. Only a sum makes a reduce-scatter.
std::vector<Pattern> reduce_patterns(const Round& round, int devices, Reduction reduction);

/// For each device, its part in a round of `Route::spread` towards the layout `copies`.
std::vector<Pattern> spread_patterns(const Round& round, const Route& route, const Layout& copies);

/// Turns each reduce-scatter in `reduce` that an all-gather of the same boxes follows in `spread` into an all-reduce.
void fuse_all_reduces(std::vector<Pattern>& reduce, std::vector<Pattern>& spread);

}  // namespace soybean
