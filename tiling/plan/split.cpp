#include "tiling/plan/split.h"

namespace soybean {

std::vector<Range> index_ranges(const IndexSpace& space, const Split& split, const Cuts& cuts, int device) {
  std::vector<Range> ranges(space.size());
  for (int index = 0; index < space.size(); ++index) ranges[index] = {0, space[index].extent};
  for (int cut = 0; cut < std::ssize(cuts); ++cut) {
    if (split[cut] != kReplicated)
      ranges[split[cut]] = ranges[split[cut]].part(coordinate(cuts, device, cut), cuts[cut]);
  }
  return ranges;
}

int count_copies(const Access& access, const Split& split, const Cuts& cuts) {
  int copies = 1;
  for (size_t cut = 0; cut < cuts.size(); ++cut) copies *= access.dim_of(split[cut]) < 0 ? cuts[cut] : 1;
  return copies;
}

std::vector<int> legal_indices(const IndexSpace& space, const Split& split, const Cuts& cuts) {
  if (space.is_replicated()) return {kReplicated};
  std::vector<int> fitting = space.splittable();
  std::erase_if(fitting, [&](int index) {
    int64_t parts = cuts[split.size()];
    for (size_t cut = 0; cut < split.size(); ++cut) parts *= split[cut] == index ? cuts[cut] : 1;
    return parts > space[index].extent;
  });
  return fitting.empty() ? space.splittable() : fitting;
}

std::vector<Split> legal_splits(const IndexSpace& space, const Cuts& cuts, const Split& held,
                                const std::vector<bool>& free) {
  std::vector<Split> splits(1);
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    std::vector<Split> longer;
    for (const Split& split : splits) {
      for (const int index : legal_indices(space, split, cuts)) {
        if (free[cut] || index == held[cut]) longer.emplace_back(split).push_back(index);
      }
    }
    splits = std::move(longer);
  }
  return splits;
}

int batch_index(const IndexSpace& space) {
  const std::vector<int> indices = space.splittable();
  for (const int index : indices) {
    if (space[index].role == IndexRole::Batch) return index;
  }
  return indices.empty() ? kReplicated : indices.front();
}

}  // namespace soybean
