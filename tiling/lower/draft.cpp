#include "tiling/lower/draft.h"

#include <utility>

namespace soybean {
namespace {

std::vector<bool> omitted_devices(const Program& program) {
  std::vector<bool> omitted;
  for (const DeviceProgram& device : program.devices) omitted.push_back(device.omitted);
  return omitted;
}

}  // namespace

const RoutePatterns& RouteBook::find(Key key) {
  if (const auto known = routes_.find(key); known != routes_.end()) return known->second;
  Route route = find_route(key.partials, key.copies, key.tiers, key.shares);
  RoutePatterns found;
  for (const Round& round : route.reduce)
    found.reduce.push_back(reduce_patterns(round, static_cast<int>(key.partials.size()), key.reduction));
  for (const Round& round : route.spread) found.spread.push_back(spread_patterns(round, route, key.copies));
  if (!key.in_halves && !found.reduce.empty() && !found.spread.empty())
    fuse_all_reduces(found.reduce.back(), found.spread.front());
  found.owned = std::move(route.owned);
  for (RoutePatterns::Rounds* rounds : {&found.reduce, &found.spread}) {
    for (std::vector<Pattern>& round : *rounds) {
      for (size_t device = 0; device < round.size(); ++device) {
        if (key.omitted[device]) round[device] = {};
      }
    }
  }
  return routes_.emplace(std::move(key), std::move(found)).first->second;
}

const RoutePatterns& Draft::route(const Layout& partials, const Layout& copies, Reduction reduction) const {
  return routes->find({partials, copies, reduction, false, tiers, {}, omitted_devices(*this)});
}

const RoutePatterns& Draft::route_of_parameter(const Layout& tiles) const {
  return routes->find({tiles, tiles, Reduction::Sum, true, tiers, state_shares, omitted_devices(*this)});
}

}  // namespace soybean
