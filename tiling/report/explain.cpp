#include "tiling/report/explain.h"

#include <fmt/ranges.h>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/plan/keeping.h"

namespace soybean {

std::vector<int> layer_starts(const Graph& graph) {
  const std::vector<Group>& groups = graph.groups();
  std::vector<int> starts;
  for (int group = 0; group < std::ssize(groups); ++group) {
    // The loss stands apart, even after a layer that goes by the same name.
    const bool is_loss =
        std::ranges::any_of(graph.results(), [&](int result) { return graph.producer(result).group == group; });
    const bool continues = group > 0 && !is_loss && groups[group].layer == groups[group - 1].layer;
    starts.push_back(continues ? starts.back() : group);
  }
  return starts;
}

std::string index_in_words(const Graph& graph, int group, int index) {
  const std::string& name = graph.groups()[group].indices[index].name;
  const IndexRole role = graph.groups()[group].indices[index].role;
  if (role == IndexRole::Batch) return "batch";
  if (role == IndexRole::Sequence) return "sequence";
  if (role == IndexRole::Head) return "heads";
  if (name.size() > 1) return fmt::to_string(fmt::join(split_text(name, '_'), " "));
  const Binding& binding = graph.nodes()[graph.groups()[group].nodes.front()].binding;
  const int read = binding.inputs.front().dim_of(index);
  const int written = binding.outputs.front().dim_of(index);
  // In an image, a channel that a transpose has moved goes by its new position.
  const bool is_image = binding.inputs.front().order == StorageOrder::ChannelsLast;
  const int dim = role == IndexRole::Channel && !is_image ? 1 : read >= 0 ? read : written;
  if (dim == 2) return "height";
  if (dim == 3) return "width";
  if (dim != 1) return name;
  const std::string noun = is_image ? "channels" : "features";
  if (read < 0) return "output " + noun;
  return written < 0 ? "input " + noun : noun;
}

Split split_from_words(const Graph& graph, int group, const std::vector<std::string>& words, const Cuts& cuts) {
  const IndexSpace& space = graph.groups()[group].indices;
  const std::vector<int> indices = space.splittable();
  std::vector<std::string> choices;
  for (const int index : indices) choices.push_back(index_in_words(graph, group, index));
  Split split;
  for (const std::string& typed : words) {
    std::string word = lower_case(typed);
    std::replace(word.begin(), word.end(), '_', ' ');
    size_t i = 0;
    while (i < indices.size() && word != choices[i] && word != space[indices[i]].name) ++i;
    if (i == indices.size()) throw InputError("it cannot be split by '{}'; {}", typed, suggest(word, choices));
    split.push_back(indices[i]);
  }
  if (split.size() == 1 || cuts.empty()) split.resize(cuts.size(), split.front());
  if (split.size() != cuts.size()) {
    throw InputError("its split has {} entries, but {} devices have {}; give one entry, or one per cut", split.size(),
                     device_count(cuts), plural(std::ssize(cuts), "cut"));
  }
  return split;
}

std::string split_in_words(const Graph& graph, const Plan& plan, int group) {
  const Split& split = plan.splits[group];
  if (!split.empty() && split.front() == kReplicated) return "replicated";
  std::vector<std::string> runs;
  int parts = 1;
  int stage = 0;
  for (size_t cut = 0; cut < split.size(); ++cut) {
    parts *= plan.cuts[cut];
    const bool is_last = cut + 1 == split.size();
    if (is_placed(split[cut])) {
      stage = stage * plan.cuts[cut] + side_placed(split[cut]);
      if (!is_last && is_placed(split[cut + 1])) continue;
      if (parts == plan.stages()) stage = StageNumbers(plan).of_group(group);
      runs.push_back(fmt::format("stage {} of {}", std::exchange(stage, 0) + 1, std::exchange(parts, 1)));
      continue;
    }
    const std::span<const int64_t> ratio = ratio_at(plan.shares, cut);
    if (!is_last && split[cut + 1] == split[cut] && ratio.empty() && ratio_at(plan.shares, cut + 1).empty()) continue;
    const std::string how = ratio.empty() ? std::to_string(parts) : fmt::format("{}", fmt::join(ratio, ":"));
    runs.push_back(index_in_words(graph, group, split[cut]) + " " + how);
    parts = 1;
  }
  return runs.empty() ? "whole" : fmt::to_string(fmt::join(runs, " × "));
}

std::string keeping_in_words(const Graph& graph, const Plan& plan, int group) {
  const bool shards =
      plan.sharded.contains(group) && std::ranges::any_of(graph.groups()[group].parameters, [&](int id) {
        return is_shardable(graph.tensor(id)) &&
               count_copies(graph.parameter_groups().at(id).access, plan.splits[group], plan.cuts) > 1;
      });
  return std::string(shards ? ", sharded" : "") + (plan.recomputed.contains(group) ? ", recomputed" : "");
}

std::vector<std::string> devices_in_words(const Plan& plan) {
  std::vector<std::string> sentences;
  if (!plan.device_ids.empty()) {
    sentences.push_back(fmt::format(
        "It uses {} of the {} devices ({}), and leaves the rest idle.", plan.devices_used(), plan.devices(),
        plan.device_ids.size() > 8 ? fmt::format("{}, ..., {}", plan.device_ids.front(), plan.device_ids.back())
                                   : fmt::format("{}", fmt::join(plan.device_ids, ", "))));
  }
  if (plan.stages() > 1) sentences.push_back(fmt::format("It has {} pipeline stages.", plan.stages()));
  if (plan.microbatches > 0)
    sentences.push_back(fmt::format("It runs a step in {} micro-batches, with the same result.", plan.microbatches));
  for (const auto& [what, shares] : {std::pair("work", &plan.shares), {"optimizer state", &plan.state_shares}}) {
    for (size_t cut = 0; cut < shares->size(); ++cut) {
      if ((*shares)[cut].empty()) continue;
      sentences.push_back(fmt::format("It shares {} {}{}.", what, fmt::join((*shares)[cut], ":"),
                                      plan.cuts.size() > 1 ? fmt::format(" at cut {}", cut + 1) : ""));
    }
  }
  return sentences;
}

}  // namespace soybean
