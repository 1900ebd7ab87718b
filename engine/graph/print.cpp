#include "engine/graph/print.h"

#include <utility>
#include <vector>

#include <fmt/format.h>

#include "engine/core/text.h"

namespace soybean {
namespace {

/// Values go by their numbers, since their names repeat.
std::string reference_to(const Graph& graph, int id) {
  const TensorInfo& info = graph.tensor(id);
  if (info.kind == TensorKind::Constant) return fmt::format("{}", info.value);
  return info.kind == TensorKind::Value ? fmt::format("%{}", id) : printable(info.name);
}

std::string declaration_of(const Graph& graph, int id) {
  const TensorInfo& info = graph.tensor(id);
  const bool channels_last = info.order == StorageOrder::ChannelsLast && info.shape.size() > 2;
  return fmt::format("{}: {}{}{}", reference_to(graph, id), name_of(info.stored.value_or(info.element)),
                     to_string(info.shape), channels_last ? " channels-last" : "");
}

std::string group_of(const Graph& graph, const Node& node) {
  if (node.parameter >= 0) return "parameter " + graph.tensor(node.parameter).name;
  return fmt::format("group {} ({})", node.group, graph.groups()[node.group].layer);
}

}  // namespace

std::string to_string(const Graph& graph) {
  std::string text;
  for (const auto& [kind, word] : {std::pair(TensorKind::Input, "input"),
                                   {TensorKind::Parameter, "parameter"},
                                   {TensorKind::State, "state"},
                                   {TensorKind::Accumulator, "accumulator"}}) {
    for (const int id : graph.tensors_of(kind)) text += fmt::format("{} {}\n", word, declaration_of(graph, id));
  }
  std::string group;
  for (const Node& node : graph.nodes()) {
    if (std::exchange(group, group_of(graph, node)) != group_of(graph, node)) text += printable(group) + "\n";
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    for (const int id : node.inputs) inputs.push_back(reference_to(graph, id));
    for (const int id : node.outputs) {
      outputs.push_back(graph.tensor(id).kind == TensorKind::Value ? declaration_of(graph, id)
                                                                   : reference_to(graph, id));
    }
    text +=
        fmt::format("  {} = {}({})\n", fmt::join(outputs, ", "), printable(node.op->name()), fmt::join(inputs, ", "));
  }
  for (const int id : graph.results()) text += fmt::format("result {}\n", reference_to(graph, id));
  return text;
}

}  // namespace soybean
