#pragma once

#include <string>

#include "tiling/plan/plan.h"

namespace soybean {

/// For each group, the first group of its layer. People see a layer's later ops, such as its bias, as part of that.
std::vector<int> layer_starts(const Graph& graph);

/// What an index of a group means to a person, by its role or else its position: "batch", "input channels", "height".
/// An index with a name longer than a letter goes by that.
std::string index_in_words(const Graph& graph, int group, int index);

/// The split that `words` name: one for all cuts or one for each, as `index_in_words` gives them or as the indices'
/// own names. Throws InputError.
Split split_from_words(const Graph& graph, int group, const std::vector<std::string>& words, const Cuts& cuts);

/// "batch 4 × output channels 2", or "stage 1 of 2 × batch 3:1", in the order of the cuts; "whole" on one device.
std::string split_in_words(const Graph& graph, const Plan& plan, int group);

/// ", sharded", ", recomputed", both or neither, to follow `split_in_words`.
std::string keeping_in_words(const Graph& graph, const Plan& plan, int group);

/// A sentence each for idle devices, stages, added micro-batches and unequal shares, where the plan has them.
std::vector<std::string> devices_in_words(const Plan& plan);

/// A group's split, and then how it keeps its weights and values.
inline std::string layer_in_words(const Graph& graph, const Plan& plan, int group) {
  return split_in_words(graph, plan, group) + keeping_in_words(graph, plan, group);
}

}  // namespace soybean
