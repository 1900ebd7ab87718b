#include "tiling/plan/plan.h"

#include <algorithm>
#include <limits>
#include <numeric>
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

void Plan::set_machine(const std::optional<Machine>& given) {
  machine = given;
  alike = given ? given->alike() : Alike();
}

StageNumbers::StageNumbers(const Plan& plan) : plan_(plan), numbers_(plan.stages()) {
  for (int cut = 0; cut < std::ssize(plan.cuts); ++cut) {
    if (plan.is_staged_at(cut)) staged_cuts_.push_back(cut);
  }
  std::vector<std::vector<int>> groups(numbers_.size());
  for (int group = 0; group < std::ssize(plan.splits) && groups.size() > 1; ++group) {
    if (const int place = place_of(group); place >= 0) groups[place].push_back(group);
  }
  // A stage may have a few groups from elsewhere, so the middle one tells.
  std::vector<int> places(groups.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, {}, [&](int place) {
    return groups[place].empty() ? std::numeric_limits<int>::max() : groups[place][groups[place].size() / 2];
  });
  for (int number = 0; number < std::ssize(places); ++number) numbers_[places[number]] = number;
}

int StageNumbers::place_of(int group) const {
  int place = 0;
  for (const int cut : staged_cuts_) {
    const int entry = plan_.splits[group][cut];
    if (!is_placed(entry)) return -1;
    place = place * plan_.cuts[cut] + side_placed(entry);
  }
  return place;
}

int StageNumbers::of_group(int group) const {
  const int place = place_of(group);
  return place < 0 ? -1 : numbers_[place];
}

int StageNumbers::of_device(int device) const {
  int place = 0;
  for (const int cut : staged_cuts_) place = place * plan_.cuts[cut] + coordinate(plan_.cuts, device, cut);
  return numbers_[place];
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
