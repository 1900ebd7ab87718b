#pragma once

#include <optional>
#include <set>
#include <vector>

#include "engine/graph/graph.h"
#include "tiling/plan/machine.h"
#include "tiling/plan/split.h"

namespace soybean {

/// How each group of a training graph is split at each cut. The search and every baseline return one.
struct Plan {
  Cuts cuts;
  /// One split per group, in the graph's order. A parameter's group has the split of the group that it follows.
  std::vector<Split> splits;
  /// The tiers and the machine come from the topology, and are not saved. A pipeline's schedule goes by the machine.
  Alike alike = {};
  std::optional<Machine> machine = {};

  /// The devices' shares of the work, and of the shards of parameters and their optimizer state.
  Shares shares = {};
  Shares state_shares = {};
  /// Groups whose weights are kept only as shards, and gathered each time that they are needed.
  std::set<int> sharded = {};
  /// Groups whose forward values are dropped, and computed again for the backward pass.
  std::set<int> recomputed = {};
  /// Where the plan runs a step in more micro-batches than the recipe asks for, their number; otherwise 0.
  int64_t microbatches = 0;
  /// Where more micro-batches may be under way in a pipeline than 1F1B has, to hide slow transfers, their number.
  int in_flight = 0;
  /// Where the plan leaves devices idle: how many there are in all, and the ids of those that it uses, in rising order.
  int offered = 0;
  std::vector<int> device_ids = {};

  int devices() const { return device_ids.empty() ? devices_used() : offered; }
  int devices_used() const { return device_count(cuts); }
  /// The id, among all devices, of one of those that the plan uses.
  int device_id(int device) const { return device_ids.empty() ? device : device_ids[device]; }
  /// Whether any group is placed at `cut`. The sides of such cuts are the stages.
  bool is_staged_at(size_t cut) const;
  int stages() const;
  Ownership ownership() const { return {alike, state_shares}; }
  void set_machine(const std::optional<Machine>& given);
  bool operator==(const Plan&) const = default;
};

/// A plan's stages, numbered from 0 as a forward pass visits them, which need not be in the order of their devices. The
/// plan must outlive it.
class StageNumbers {
 public:
  explicit StageNumbers(const Plan& plan);

  /// -1 for a group that spans stages.
  int of_group(int group) const;
  int of_device(int device) const;

 private:
  /// The group's stage in the order of the devices, or -1.
  int place_of(int group) const;

  const Plan& plan_;
  std::vector<int> staged_cuts_;
  /// By place.
  std::vector<int> numbers_;
};

/// The same plan for another graph of the same model, such as one for a shorter batch or for evaluation. A group
/// of `to` with no namesake in `from` that it can follow is split by batch, in the stage of the group before it.
Plan carry_over(const Plan& plan, const Graph& from, const Graph& to);

}  // namespace soybean
