#pragma once

#include <vector>

#include "engine/graph/graph.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// A tensor's layout under one split, kept by dimension so that two can be compared quickly.
class Tiling {
 public:
  Tiling(const IndexSpace& space, const Access& access, const Split& split, const Cuts& cuts);

  int cut_count() const { return static_cast<int>(cuts_.size()); }
  /// How many cuts from `first` on have copies or addends on their sides.
  int unsplit_cuts(int first) const { return static_cast<int>(std::count(dim_at_.begin() + first, dim_at_.end(), -1)); }
  /// The elements of all tiles.
  int64_t held() const { return held_; }

  friend int64_t elements_moved(const Tiling& a, const Tiling& b);

 private:
  Cuts cuts_;
  /// The dimension that each cut splits, or -1 where the sides hold copies or addends.
  std::vector<int> dim_at_;
  /// Each device's range, by dimension.
  std::vector<std::vector<Range>> ranges_;
  bool has_window_;
  int64_t whole_ = 1;
  int64_t held_ = 0;
};

/// The elements that `find_route` sends between two tilings, either way, without finding the route.
int64_t elements_moved(const Tiling& a, const Tiling& b);

/// A conversion that lowering will make: a value on its way to a group that reads it, or the sum of a gradient
/// with the sharing of its parameter's new value.
struct Flow {
  int from_group = 0;
  int to_group = 0;
  const Access* written = nullptr;
  const Access* read = nullptr;
  bool is_update = false;
};

/// The graph must outlive the result.
std::vector<Flow> find_flows(const Graph& graph);

/// The bytes that one step sends from one device to another.
struct Traffic {
  /// A message counts for the slowest cut that it crosses.
  std::vector<int64_t> per_cut;
  /// A conversion counts for the later of its two groups.
  std::vector<int64_t> per_group;
  int64_t total = 0;
};

Traffic predict_traffic(const Graph& graph, const Plan& plan);

}  // namespace soybean
