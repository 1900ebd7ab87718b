#pragma once

#include <array>

#include "engine/core/element_type.h"

namespace soybean {

/// For g workers, each taking part with pieces of `count` elements:
enum class CollectiveKind {
  ReduceScatter,  ///< g pieces in, and the sum of everyone's piece i out on member i
  AllGather,      ///< one piece in, and everyone's out; the source may be its own piece of the target
  AllReduce,      ///< g pieces in, and their g sums out
  AllToAll,       ///< g pieces in, and everyone's piece i out on member i
};

constexpr const char* name_of(CollectiveKind collective) {
  constexpr std::array kNames = {"reduce-scatter", "all-gather", "all-reduce", "all-to-all"};
  return kNames[static_cast<size_t>(collective)];
}

/// What one member of a collective sends, as a ring does.
constexpr int64_t collective_bytes(CollectiveKind collective, int64_t members, int64_t count, ElementType type) {
  return (collective == CollectiveKind::AllReduce ? 2 : 1) * (members - 1) * count * element_bytes(type);
}

}  // namespace soybean
