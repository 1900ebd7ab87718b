#include "tiling/lower/pattern.h"

#include <algorithm>

namespace soybean {
namespace {

std::vector<Pattern> sort_hops(const Round& round, int devices) {
  std::vector<Pattern> patterns(devices);
  for (const Hop& hop : round) {
    patterns[hop.from].sends[hop.to].push_back(hop.box);
    patterns[hop.to].receives[hop.from].push_back(hop.box);
  }
  for (int device = 0; device < devices; ++device) {
    std::vector<int>& group = patterns[device].group;
    for (const auto& [peer, boxes] : patterns[device].sends) group.push_back(peer);
    group.insert(std::lower_bound(group.begin(), group.end(), device), device);
  }
  return patterns;
}

bool all_alike(const std::map<int, Boxes>& legs) {
  return std::all_of(legs.begin(), legs.end(), [&](const auto& leg) { return leg.second == legs.begin()->second; });
}

/// Marks as `collective` each group whose members all send each other, and only each other, equal amounts, and
/// each pass `fits(member, amount)`.
template <typename Fits>
void recognise(std::vector<Pattern>& patterns, CollectiveKind collective, Fits fits) {
  for (int device = 0; device < std::ssize(patterns); ++device) {
    const Pattern& leader = patterns[device];
    if (leader.collective || leader.sends.empty() || leader.group.front() != device) continue;
    const int64_t count = volume(leader.sends.begin()->second);
    const auto takes_part = [&](int member) {
      const Pattern& pattern = patterns[member];
      return pattern.group == leader.group && pattern.receives.size() == pattern.sends.size() &&
             std::all_of(pattern.sends.begin(), pattern.sends.end(),
                         [&](const auto& leg) { return volume(leg.second) == count; }) &&
             fits(member, count);
    };
    if (!std::all_of(leader.group.begin(), leader.group.end(), takes_part)) continue;
    for (const int member : leader.group) patterns[member].collective = collective;
  }
}

}  // namespace

int64_t volume(const Boxes& boxes) {
  int64_t count = 0;
  for (const Box& box : boxes) count += box.volume();
  return count;
}

std::vector<Pattern> reduce_patterns(const Round& round, int devices, Reduction reduction) {
  std::vector<Pattern> patterns = sort_hops(round, devices);
  if (reduction == Reduction::Sum) {
    recognise(patterns, CollectiveKind::ReduceScatter,
              [&](int member, int64_t /*count*/) { return all_alike(patterns[member].receives); });
  }
  return patterns;
}

std::vector<Pattern> spread_patterns(const Round& round, const Route& route, const Layout& copies) {
  std::vector<Pattern> patterns = sort_hops(round, static_cast<int>(copies.size()));
  recognise(patterns, CollectiveKind::AllGather, [&](int member, int64_t /*count*/) {
    const Boxes& own = patterns[member].sends.begin()->second;
    return all_alike(patterns[member].sends) &&
           std::all_of(own.begin(), own.end(), [&](const Box& box) { return copies[member].contains(box); });
  });
  recognise(patterns, CollectiveKind::AllToAll, [&](int member, int64_t count) {
    int64_t stays = 0;
    for (const Box& box : route.owned[member]) stays += copies[member].contains(box) ? box.volume() : 0;
    return stays == count;
  });
  return patterns;
}

void fuse_all_reduces(std::vector<Pattern>& reduce, std::vector<Pattern>& spread) {
  const auto mirrored = [&](int member) {
    return reduce[member].collective == CollectiveKind::ReduceScatter &&
           spread[member].collective == CollectiveKind::AllGather && reduce[member].sends == spread[member].receives;
  };
  for (int device = 0; device < std::ssize(reduce); ++device) {
    const std::vector<int>& group = reduce[device].group;
    if (group.front() != device || !std::all_of(group.begin(), group.end(), mirrored)) continue;
    for (const int member : group) {
      reduce[member].collective = CollectiveKind::AllReduce;
      spread[member] = {};
    }
  }
}

}  // namespace soybean
