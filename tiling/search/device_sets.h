#pragma once

#include <vector>

#include "tiling/search/planner.h"

namespace soybean {

/// The sets of devices that a plan might use. Each is given as a *skeleton*: a plan that has its cuts, device_ids,
/// machine and shares, and no splits yet. The request must outlive it.
class DeviceSets {
 public:
  DeviceSets(const Workload& step, const PlanRequest& request);

  /// Under the objective of time, work is shared by speed. State is shared by the devices' limits.
  Plan all() const;
  Plan fastest_device() const;
  /// Ever smaller ones, down to a single device. Each leaves out the slowest side of the slowest cut, or of the first
  /// cut whose sides are unequal.
  std::vector<Plan> fewer() const;

  /// The step's kernels alone, if they were shared perfectly among a skeleton's devices.
  double ideal_seconds(const Plan& skeleton) const;

 private:
  /// For each of the request's cuts, the sides that are used.
  using Sides = std::vector<std::vector<int>>;

  Sides all_sides() const;
  std::vector<int> device_ids_of(const Sides& sides) const;
  Plan skeleton_of(const Sides& sides) const;
  Sides without_slowest(Sides sides, int cut) const;
  Shares speeds_by_cut(const Sides& sides) const;

  const PlanRequest& request_;
  /// Steps per second, for each device alone.
  std::vector<double> speeds_;
};

}  // namespace soybean
