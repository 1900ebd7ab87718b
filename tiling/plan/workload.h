#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "tiling/plan/plan.h"

namespace soybean {

/// A step of more micro-batches than this is not interleaved: they go through a plan's stages one at a time.
inline constexpr int64_t kMostPipelinedPasses = 256;

/// `wanted`, or up to half as many more if that makes them equal.
inline int64_t even_microbatches(int64_t batch, int64_t wanted) {
  for (int64_t more = wanted; more <= std::min(3 * wanted / 2, kMostPipelinedPasses); ++more) {
    if (batch % more == 0) return more;
  }
  return wanted;
}

/// Groups a training step's passes into the programs that run them: a pipeline's into one, which interleaves them, and
/// otherwise each into its own.
template <typename Pass>
std::vector<std::vector<Pass>> group_into_programs(const Plan& plan, const std::vector<Pass>& passes) {
  if (plan.stages() > 1 && std::ssize(passes) <= kMostPipelinedPasses) return {passes};
  std::vector<std::vector<Pass>> programs;
  programs.reserve(passes.size());
  for (const Pass& pass : passes) programs.push_back({pass});
  return programs;
}

/// The graphs that one step runs: one pass for each micro-batch. They must outlive it.
struct Workload {
  struct Pass {
    const Graph* graph = nullptr;
    /// How many times a step runs it.
    int count = 1;
  };

  /// The graph that plans are made for: a last pass, of the largest micro-batch. Each pass has the first of its groups.
  const Graph* graph;
  std::vector<Pass> passes;

  /// A step of one pass.
  Workload(const Graph& only) : graph(&only), passes{{&only}} {}  // NOLINT(google-explicit-constructor)
  Workload(const Graph& planned, std::vector<Pass> all) : graph(&planned), passes(std::move(all)) {}

  int microbatches() const;
  /// The samples of all passes.
  int64_t batch() const;
  Plan plan_of(const Pass& pass, const Plan& plan) const {
    return pass.graph == graph ? plan : carry_over(plan, *graph, *pass.graph);
  }
};

/// The same step in another number of micro-batches, from 1 to its batch.
using StepInParts = std::function<Workload(int64_t microbatches)>;

}  // namespace soybean
