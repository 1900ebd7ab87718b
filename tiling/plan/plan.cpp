#include "tiling/plan/plan.h"

#include <algorithm>
#include <optional>

namespace soybean {
namespace {

/// The split of `to` that names the same indices, if it has them and they can be split.
std::optional<Split> translate(const Split& split, const Group& from, const Group& to) {
  if (from.layer != to.layer || from.op != to.op || from.indices.splittable().size() != to.indices.splittable().size())
    return std::nullopt;
  Split same;
  for (const int index : split) {
    same.push_back(index < 0 ? index : to.indices.find(from.indices[index].name));
    if (index >= 0 && (same.back() < 0 || !to.indices[same.back()].splittable())) return std::nullopt;
  }
  return same;
}

}  // namespace

bool Plan::is_staged_at(size_t cut) const {
  return std::ranges::any_of(splits, [&](const Split& split) { return is_placed(split[cut]); });
}

int Plan::stages() const {
  int count = 1;
  for (size_t cut = 0; cut < cuts.size(); ++cut) count *= is_staged_at(cut) ? cuts[cut] : 1;
  return count;
}

int Plan::stage_of(int group) const {
  int stage = 0;
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    const int entry = splits[group][cut];
    if (!is_placed(entry) && is_staged_at(cut)) return -1;
    if (is_placed(entry)) stage = stage * cuts[cut] + side_placed(entry);
  }
  return stage;
}

void Plan::set_machine(const std::optional<Machine>& given) {
  machine = given;
  alike = given ? given->alike() : Alike();
}

Plan carry_over(const Plan& plan, const Graph& from, const Graph& to) {
  Plan carried = plan;
  carried.splits.clear();
  carried.sharded.clear();
  carried.recomputed.clear();
  int next = 0;
  for (const Group& group : to.groups()) {
    const auto number = static_cast<int>(carried.splits.size());
    std::optional<Split> split;
    for (int source = next; source < std::ssize(from.groups()) && !split; ++source) {
      split = translate(plan.splits[source], from.groups()[source], group);
      if (!split) continue;
      next = source + 1;
      if (plan.sharded.contains(source)) carried.sharded.insert(number);
      if (plan.recomputed.contains(source)) carried.recomputed.insert(number);
    }
    if (!split) {
      split.emplace(plan.cuts.size(), batch_index(group.indices));
      for (size_t cut = 0; cut < plan.cuts.size() && number > 0 && !group.indices.is_replicated(); ++cut) {
        if (is_placed(carried.splits.back()[cut])) (*split)[cut] = carried.splits.back()[cut];
      }
    }
    carried.splits.push_back(*split);
  }
  return carried;
}

}  // namespace soybean
