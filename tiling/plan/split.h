#pragma once

#include <vector>

#include "engine/graph/index_space.h"
#include "tiling/plan/cuts.h"

namespace soybean {

/// The index of a group that each cut splits.
using Split = std::vector<int>;
/// Stands for the index in a group that has none to split. The sides of the cut do the same work.
inline constexpr int kReplicated = -1;

/// Stands for the index in a group that one side of the cut runs alone, as a stage of a pipeline does.
constexpr int placed_on(int side) { return -2 - side; }
constexpr bool is_placed(int entry) { return entry < kReplicated; }
constexpr int side_placed(int entry) { return -2 - entry; }
/// A split with 0 wherever it is not placed.
inline Split placement_of(Split split) {
  for (int& entry : split) entry = is_placed(entry) ? entry : 0;
  return split;
}

/// One box per device. Where boxes overlap they are copies if an op reads them, and partial sums if an op wrote them.
using Layout = std::vector<Box>;

/// A device's range of every index. Each cut shares what the cuts before it left, so ranges may be uneven or empty.
/// They are all empty on a device that a placed group leaves out.
std::vector<Range> index_ranges(const IndexSpace& space, const Split& split, const Cuts& cuts, int device,
                                const Shares& shares = {});

/// The device with the most of a group: the first on the largest side of each cut, or on the side where it is placed.
int busiest_device(const Split& split, const Cuts& cuts, const Shares& shares);

/// How many devices hold each tile of an operand without windows.
int count_copies(const Access& access, const Split& split, const Cuts& cuts);

/// Whether two operands of one shape have the same tiles, but for the sides that they are placed on.
bool tiled_alike(const Access& a, const Split& a_split, const Access& b, const Split& b_split);

/// The indices that the cut after those of `split` may split: those that leave no tile empty, or all the splittable
/// ones if there are none such.
std::vector<int> legal_indices(const IndexSpace& space, const Split& split, const Cuts& cuts);

/// Every legal split that differs from `held` only at the cuts marked `free`. Where `held` is placed, it stays.
std::vector<Split> legal_splits(const IndexSpace& space, const Cuts& cuts, const Split& held,
                                const std::vector<bool>& free);

/// The batch, or else the first index that can be split, or else kReplicated.
int batch_index(const IndexSpace& space);

}  // namespace soybean
