#include "tiling/plan/plan.h"

#include <optional>

namespace soybean {
namespace {

/// The split of `to` that names the same indices, if it has them and they can be split.
std::optional<Split> translate(const Split& split, const Group& from, const Group& to) {
  if (from.layer != to.layer || from.op != to.op || from.indices.splittable().size() != to.indices.splittable().size())
    return std::nullopt;
  Split same;
  for (const int index : split) {
    same.push_back(index == kReplicated ? kReplicated : to.indices.find(from.indices[index].name));
    if (index != kReplicated && (same.back() < 0 || !to.indices[same.back()].splittable())) return std::nullopt;
  }
  return same;
}

}  // namespace

Plan carry_over(const Plan& plan, const Graph& from, const Graph& to) {
  Plan carried{plan.cuts, {}, plan.alike};
  size_t next = 0;
  for (const Group& group : to.groups()) {
    std::optional<Split> split;
    for (size_t source = next; source < from.groups().size() && !split; ++source) {
      split = translate(plan.splits[source], from.groups()[source], group);
      if (split) next = source + 1;
    }
    carried.splits.push_back(split.value_or(Split(plan.cuts.size(), batch_index(group.indices))));
  }
  return carried;
}

}  // namespace soybean
