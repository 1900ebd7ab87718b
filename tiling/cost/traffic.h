#pragma once

#include <vector>

#include "tiling/plan/keeping.h"
#include "tiling/plan/run_graph.h"
#include "tiling/plan/workload.h"

namespace soybean {

/// A tensor's layout under one split, kept by dimension so that two can be compared quickly.
class Tiling {
 public:
  Tiling(const IndexSpace& space, const Access& access, const Split& split, const Cuts& cuts,
         const Shares& shares = {});

  int cut_count() const { return static_cast<int>(cuts_.size()); }
  /// Whether any cut from `first` on has copies or partial sums on its sides.
  bool is_unsplit_from(int first) const { return std::count(dim_at_.begin() + first, dim_at_.end(), -1) > 0; }
  /// The elements of all tiles.
  int64_t held() const { return held_; }

  bool same_elements(const Tiling& other) const { return ranges_ == other.ranges_; }

  friend int64_t elements_moved(const Tiling& a, const Tiling& b);
  friend int64_t elements_moved_to_shards(const Tiling& other, const Tiling& parameter, const Ownership& ownership);

 private:
  Box box(int device) const;

  Cuts cuts_;
  /// For each cut, the dimension that it splits; or -1 where the sides hold copies or partial sums; or the split's
  /// entry where the group is placed.
  std::vector<int> dim_at_;
  /// Each device's range, by dimension.
  std::vector<std::vector<Range>> ranges_;
  bool has_window_;
  StorageOrder order_;
  int64_t whole_ = 1;
  int64_t held_ = 0;
};

/// The elements that `find_route` sends between two tilings, either way, without finding the route.
int64_t elements_moved(const Tiling& a, const Tiling& b);

/// As `elements_moved`, between a tiling and the shards of a parameter. The tiling may have only the first of the
/// parameter's cuts, and then only what crosses those counts.
int64_t elements_moved_to_shards(const Tiling& other, const Tiling& parameter, const Ownership& ownership);

/// A conversion that lowering will make.
struct Flow {
  enum class Kind {
    Value,   ///< A value on its way to a group that reads it.
    Update,  ///< The sum of a gradient that lies as its parameter does, with the sharing of the new values.
    Shards,  ///< Between a parameter's shards, which are of `read`, and any tiles of it or of a gradient.
    Tied,    ///< As Shards, unless those tiles are the parameter's own. Then nothing moves.
  };

  int from_group = 0;
  int to_group = 0;
  const Access* written = nullptr;
  const Access* read = nullptr;
  Kind kind = Kind::Value;
  int64_t element_bytes = kElementBytes;
  /// False for a flow that only the last micro-batch's pass has.
  bool every_pass = true;
  /// Whether no kernel need wait for it at once.
  bool overlaps = false;
  /// The value that flows; or the parameter, for a flow of it or of its gradients.
  int tensor = -1;

  /// The bytes that cross the cuts of `from` and `to`, the tilings of the two sides over the first few cuts.
  /// `whole_from` and `whole_to` are their tilings over all cuts.
  int64_t bytes(const Tiling& from, const Tiling& to, const Tiling& whole_from, const Tiling& whole_to,
                const Ownership& ownership) const;
};

/// Every conversion that lowering the graph will make. The graph must outlive the result.
std::vector<Flow> find_flows(const Graph& graph, const ShardedParameters& sharded);

/// The bytes that one step sends from one device to another.
struct Traffic {
  /// A message counts for the slowest cut that it crosses. Alike cuts are crossed together, so only their sum is exact:
  /// it is shared among them as if they were crossed one by one.
  std::vector<int64_t> per_cut;
  /// A conversion counts for the later of its two groups.
  std::vector<int64_t> per_group;
  int64_t total = 0;
};

Traffic predict_traffic(const Workload& step, const Plan& plan);

}  // namespace soybean
