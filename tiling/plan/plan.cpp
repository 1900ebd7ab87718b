#include "tiling/plan/plan.h"

#include "engine/core/error.h"

namespace soybean {

Plan carry_over(const Plan& plan, const Graph& from, const Graph& to) {
  Plan carried{plan.cuts, {}};
  auto source = from.groups().begin();
  for (const Group& group : to.groups()) {
    if (group.indices.is_replicated()) {
      carried.splits.emplace_back(plan.cuts.size(), kReplicated);
      continue;
    }
    source = std::find_if(source, from.groups().end(), [&](const Group& other) {
      return other.layer == group.layer && other.op == group.op && !other.indices.is_replicated();
    });
    if (source == from.groups().end()) {
      throw InputError("{} in layer '{}' is not in the graph that was planned", group.op, group.layer);
    }
    Split& split = carried.splits.emplace_back();
    for (const int index : plan.splits[source - from.groups().begin()]) {
      split.push_back(group.indices.find(source->indices[index].name));
      SOYBEAN_ASSERT(split.back() >= 0);
    }
    ++source;
  }
  return carried;
}

}  // namespace soybean
