#pragma once

#include <string>
#include <vector>

#include "tiling/plan/plan.h"

namespace soybean {

/// A layer's part of a plan, over all of its ops; or that of several layers.
struct LayerReport {
  /// Its first group, which gives its name, op and split.
  int group = 0;
  std::string name;
  std::string op;
  std::string split;
  /// From 0, or -1 if it spans the stages.
  int stage = 0;
  bool has_weights = false;
  int64_t bytes = 0;
  /// What its busiest device holds for it through a step.
  int64_t memory_bytes = 0;
  double seconds = 0;

  void add_figures(const LayerReport& other);
};

using LayerRows = std::vector<LayerReport>;

/// A row for each layer, without figures.
LayerRows layers_of(const Graph& graph, const Plan& plan);

/// A run of blocks that are alike but for their numbers, such as h.0 to h.11, becomes one, named as in h.0-11.attn.
LayerRows fold_blocks(const LayerRows& rows);
/// Only the layers that have weights, each with the figures of those up to the next. Their names lose the first parts
/// that all share.
LayerRows with_weights(const LayerRows& rows);
/// Neighbours that are split alike become one row, named as in "conv1 to conv5".
LayerRows join_runs(const LayerRows& rows);
/// As few of those three as leave at most `most` rows. If they leave more, the quickest become one last row.
LayerRows shorten(const LayerRows& rows, size_t most);

/// "layers.3" for "layers.3.mlp.up", and all of a name that has no block.
std::string block_of(const std::string& name);

}  // namespace soybean
