#include "tiling/plan/split.h"

#include <algorithm>

namespace soybean {

std::vector<Range> index_ranges(const IndexSpace& space, const Split& split, const Cuts& cuts, int device,
                                const Shares& shares) {
  std::vector<Range> ranges(space.size());
  for (int index = 0; index < space.size(); ++index) ranges[index] = {0, space[index].extent};
  for (int cut = 0; cut < std::ssize(cuts); ++cut) {
    const int side = coordinate(cuts, device, cut);
    if (split[cut] >= 0) ranges[split[cut]] = side_of(ranges[split[cut]], side, cuts, shares, cut);
    if (is_placed(split[cut]) && side != side_placed(split[cut])) return std::vector<Range>(space.size());
  }
  return ranges;
}

int busiest_device(const Split& split, const Cuts& cuts, const Shares& shares) {
  int device = 0;
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    const std::span<const int64_t> ratio = ratio_at(shares, cut);
    const auto largest = static_cast<int>(std::ranges::max_element(ratio) - ratio.begin());
    device = device * cuts[cut] + (is_placed(split[cut]) ? side_placed(split[cut]) : largest);
  }
  return device;
}

int count_copies(const Access& access, const Split& split, const Cuts& cuts) {
  int copies = 1;
  for (size_t cut = 0; cut < cuts.size(); ++cut)
    copies *= access.dim_of(split[cut]) < 0 && !is_placed(split[cut]) ? cuts[cut] : 1;
  return copies;
}

bool tiled_alike(const Access& a, const Split& a_split, const Access& b, const Split& b_split) {
  for (size_t cut = 0; cut < a_split.size(); ++cut) {
    const int dim = a.dim_of(a_split[cut]);
    if (is_placed(a_split[cut]) != is_placed(b_split[cut]) || dim != b.dim_of(b_split[cut])) return false;
    if (dim >= 0 && a.dims[dim].scale != b.dims[dim].scale) return false;
  }
  return !a.has_window() && !b.has_window();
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
      for (const int index :
           cut < held.size() && is_placed(held[cut]) ? std::vector{held[cut]} : legal_indices(space, split, cuts)) {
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
