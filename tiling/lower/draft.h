#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "engine/program/program.h"
#include "tiling/lower/pattern.h"

namespace soybean {

/// A route as each device's patterns, by round and device.
struct RoutePatterns {
  using Rounds = std::vector<std::vector<Pattern>>;
  Rounds reduce;
  std::vector<Boxes> owned;
  Rounds spread;
};

/// Routes that have been found. Deep models repeat their layers, and finding one is quadratic in the devices.
class RouteBook {
 public:
  struct Key {
    Layout partials;
    Layout copies;
    Reduction reduction = Reduction::Sum;
    /// Whether the two halves run apart, as a parameter's do.
    bool in_halves = false;
    Cuts tiers;
    Shares shares;
    /// Devices that get no patterns.
    std::vector<bool> omitted;

    bool operator<(const Key& other) const { return fields() < other.fields(); }

   private:
    std::tuple<const Layout&, const Layout&, Reduction, bool, const Cuts&, const Shares&, const std::vector<bool>&>
    fields() const {
      return {partials, copies, reduction, in_halves, tiers, shares, omitted};
    }
  };

  /// The route for `key`, which lasts as long as the book.
  const RoutePatterns& find(Key key);

 private:
  std::map<Key, RoutePatterns> routes_;
};

/// A program that is being written.
struct Draft : Program {
  /// For each tier, how the devices that share a parameter's tile divide it.
  Shares state_shares;
  std::shared_ptr<RouteBook> routes;
  /// The devices that are not omitted.
  std::vector<int> wanted;

  const RoutePatterns& route(const Layout& partials, const Layout& copies, Reduction reduction) const;
  const RoutePatterns& route_of_parameter(const Layout& tiles) const;
};

}  // namespace soybean
