#include "tiling/report/explain.h"

#include "engine/core/error.h"
#include "engine/core/text.h"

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
  if (name.size() > 1) return join(split_text(name, '_'), " ");
  const Binding& binding = graph.nodes()[graph.groups()[group].nodes.front()].binding;
  const int read = binding.inputs.front().dim_of(index);
  const int written = binding.outputs.front().dim_of(index);
  // In an image, a channel that a transpose has moved goes by its new place.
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
  for (size_t cut = 0; cut < split.size(); ++cut) {
    parts *= plan.cuts[cut];
    if (cut + 1 < split.size() && split[cut + 1] == split[cut]) continue;
    runs.push_back(fmt::format("{} {}", index_in_words(graph, group, split[cut]), std::exchange(parts, 1)));
  }
  return runs.empty() ? "whole" : join(runs, " × ");
}

}  // namespace soybean
