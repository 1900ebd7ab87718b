#pragma once

#include <set>

#include "engine/graph/graph.h"
#include "engine/program/program.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// Where a parameter is kept.
struct ParameterLayout {
  std::string name;
  Shape shape;
  Layout boxes;
  ElementType type = ElementType::Float32;
};
using ParameterLayouts = std::vector<ParameterLayout>;

/// Each parameter lies as the group that it follows reads it, and one that nothing reads is whole on every device.
/// Throws InputError for one that is read only through windows.
ParameterLayouts parameter_layouts(const Graph& graph, const Plan& plan);

/// Turns a graph and a plan for it into each device's kernels and transfers, with a static memory plan. One device
/// takes the same path as any other number. It allocates no tensors.
///
/// The values in `keep` stay readable after a step.
Program lower(const Graph& graph, const Plan& plan, const std::set<int>& keep = {});
/// The same for a program that shares its parameters with that of another graph, and may leave some of them unread.
Program lower(const Graph& graph, const Plan& plan, const ParameterLayouts& parameters, const std::set<int>& keep);

/// The same instructions and waits without the memory plan, which takes longer: enough to simulate, not to run.
Program lower_for_timing(const Graph& graph, const Plan& plan);

}  // namespace soybean
