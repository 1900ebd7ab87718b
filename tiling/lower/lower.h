#pragma once

#include <memory>
#include <set>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/program/program.h"
#include "tiling/plan/workload.h"

namespace soybean {

/// Where a parameter is kept.
struct ParameterLayout {
  std::string name;
  Shape shape;
  Layout boxes;
  ElementType type = ElementType::Float32;
  /// Whether the devices keep only their shards of those boxes.
  bool sharded = false;
  /// Whether several stages have copies (tiling/plan/keeping.h).
  bool mirrored = false;
  /// Whether nothing updates it.
  bool frozen = false;

  bool operator==(const ParameterLayout&) const = default;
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

/// A graph of the model that a plan was made for, such as a micro-batch's or one for evaluation.
struct PassToLower {
  const Graph* graph = nullptr;
  int64_t samples = 0;
  std::set<int> keep = {};
  /// Whether only the updates run, which must read nothing but state. They are then the program's only pass.
  bool only_updates = false;

  bool operator==(const PassToLower&) const = default;
};

/// Lowers passes that share their parameters with the graph `planned`. They may leave some of those unread, and have
/// others. Several passes are interleaved as a pipeline.
Program lower(const Graph& planned, const Plan& plan, const std::vector<PassToLower>& passes);

/// Some passes that make one program, and how many times a step runs that.
struct PassesToLower {
  std::vector<PassToLower> passes;
  int count = 1;
};
std::vector<PassesToLower> programs_of(const Workload& step, const Plan& plan);

class RouteBook;

/// As `lower`, for just the devices that the plan uses, with the waits that the data needs and no memory plan. If any
/// devices are `wanted`, the others are omitted.
Program sketch(const Graph& planned, const Plan& plan, const std::vector<PassToLower>& passes,
               const std::vector<int>& wanted, const std::shared_ptr<RouteBook>& routes);

}  // namespace soybean
