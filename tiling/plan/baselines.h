#pragma once

#include <cstdint>

#include "tiling/plan/plan.h"

namespace soybean {

// In the first three baselines the loss is split by batch. In all, tiles may be empty, and shares are even.

/// Every group splits the batch.
Plan data_parallel_plan(const Graph& graph, const Cuts& cuts);

/// A group with a parameter splits the parameter's first index, its outputs; the others follow their producer.
Plan model_parallel_plan(const Graph& graph, const Cuts& cuts);

/// Krizhevsky's "one weird trick": data parallel up to the last op with a window, then model parallel.
Plan owt_plan(const Graph& graph, const Cuts& cuts);

/// Megatron's split. A product with a weight splits its inputs if they arrive split, and otherwise its outputs, so
/// that only every second one leaves partial sums. What follows partial sums splits the sequence, and all else follows
/// its input.
Plan tensor_parallel_plan(const Graph& graph, const Cuts& cuts);

/// Data parallelism with every weight sharded, as PyTorch's FSDP has it.
Plan fsdp_plan(const Graph& graph, const Cuts& cuts);

/// A stage on each device, with about the same FLOPs on each.
Plan pipeline_plan(const Graph& graph, const Cuts& cuts);

/// The numbers of devices in each direction of a hand-made plan, from the slowest link to the fastest.
struct Hybrid {
  int pipeline = 1;
  int data = 1;
  int tensor = 1;
  /// Whether the data's replicas share their weights, as in FSDP.
  bool shards = false;
  bool recomputes = false;

  int devices() const { return pipeline * data * tensor; }
  /// `offered`, if those fall into its three runs; or else those of each run.
  Cuts cuts(const Cuts& offered) const;
};

/// As `pipeline_plan`, `data_parallel_plan` and `tensor_parallel_plan`, each at its own run of the hybrid's `cuts`.
Plan hybrid_plan(const Graph& graph, const Cuts& cuts, const Hybrid& hybrid);

/// A legal split of each group, drawn from `seed`.
Plan random_plan(const Graph& graph, const Cuts& cuts, uint64_t seed);

/// As `random_plan`, and by chance also with stages, unequal shares, sharding and recomputation.
Plan random_mixed_plan(const Graph& graph, const Cuts& cuts, uint64_t seed);

}  // namespace soybean
