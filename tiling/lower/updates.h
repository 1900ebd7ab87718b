#pragma once

#include <map>
#include <vector>

#include "engine/graph/graph.h"
#include "tiling/lower/conversion.h"

namespace soybean {

/// A parameter with tiles of up to this many elements waits in a bucket, which is sent once it is this full.
inline constexpr int64_t kSmallTileElements = int64_t{1} << 16;
inline constexpr int64_t kBucketElements = int64_t{1} << 18;

/// Lowers updates: each sums its gradient into slices, updates those, and shares the new values.
///
/// For a small parameter those transfers would be all latency. So the ones that the same devices share are laid end
/// to end in a bucket, and travel as one flat tensor. The graph and the program must outlive it.
class UpdateLowering {
 public:
  UpdateLowering(const Graph& graph, Program& program) : graph_(graph), program_(program) {}

  /// `gradient` is addends, laid out as the parameter is. Returns addends of it that outlast the update.
  Tiles add(const Update& update, const Tiles& parameter, const Tiles& gradient);
  /// Lowers what is still waiting.
  void finish();

 private:
  struct Waiting {
    const Update* update;
    Tiles parameter;
    Tiles gradient;
  };
  using Bucket = std::vector<Waiting>;

  int group_of(const Update& update) const { return graph_.nodes()[graph_.tensor(update.gradient).producer].group; }
  Tiles lower_alone(const Waiting& waiting);
  void lower_bucket(const std::vector<int>& sharing, const Bucket& bucket);
  /// Gives the device its share of the optimizer's state, `slice` of the parameter, and the kernel that updates it.
  void emit_update(int device, const Update& update, const Placement& slice, Address gradient, Lane lane);

  const Graph& graph_;
  Program& program_;
  /// By who shares with whom: for each device, the first with the same tile.
  std::map<std::vector<int>, Bucket> buckets_;
};

}  // namespace soybean
