#pragma once

#include <vector>

#include "tiling/search/planner.h"

namespace soybean {

/// The sets of devices that a plan might use. Each is given as a *skeleton*: a plan that has its cuts, device ids,
/// machine and shares, and no splits yet. The request must outlive it.
///
/// Under the objective of time, work is shared by speed; under bytes, evenly. A device's speed is that of this model's
/// kernels on it, so its memory bandwidth counts too. The shards of parameters and optimizer state are shared by the
/// devices' memory limits, if all have their own. A fast device with little memory thus does more of the work, and
/// keeps less of the state.
class DeviceSets {
 public:
  DeviceSets(const Workload& step, const PlanRequest& request);

  /// The skeleton that uses every device.
  Plan all() const;
  /// Each kind of device alone, the fastest first.
  std::vector<Plan> singles() const;
  /// Up to about 16 ever smaller sets of several. Among unlike machines, the first are each machine, and the rest
  /// without it. Any other comes from a larger set by leaving out
  /// the slowest side of the slowest cut, or of the first cut whose sides are unequal. A cut of over eight sides loses
  /// its slower half at once.
  std::vector<Plan> fewer() const;

  /// The time of the step's kernels alone, if they were shared perfectly among a skeleton's devices. The search takes
  /// it as a lower bound for those devices.
  double ideal_seconds(const Plan& skeleton) const;

 private:
  /// For each of the request's cuts, the sides that are used.
  using Sides = std::vector<std::vector<int>>;

  Sides all_sides() const;
  std::vector<int> device_ids_of(const Sides& sides) const;
  Plan skeleton_of(const Sides& sides) const;
  Plan alone(int device) const;
  std::vector<Sides> by_machine() const;
  Sides without_slowest(Sides sides, int cut) const;
  Shares speeds_by_cut(const Sides& sides) const;

  const PlanRequest& request_;
  /// Steps per second, for each device alone.
  std::vector<double> speeds_;
};

}  // namespace soybean
