#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/text.h"
#include "engine/graph/print.h"
#include "train/report/table.h"
#include "train/run/choose_model.h"

namespace soybean {

namespace {

struct ShownLayer {
  std::string name;
  std::string type;
  Shape output;
  std::string tie = {};
};

std::vector<ShownLayer> listed_layers(const Model& model) {
  std::vector<ShownLayer> shown;
  const std::vector<Shape> outputs = layer_outputs(model);
  for (const Layer& layer : model.layers)
    shown.push_back({layer.name, layer.type, outputs[shown.size()], layer.tie ? model.layers[*layer.tie].name : ""});
  return shown;
}

/// An architecture's are those that it names to the builder. Each goes by its first op that reads a parameter.
std::vector<ShownLayer> built_layers(const Graph& graph) {
  std::vector<ShownLayer> shown;
  bool has_parameter = false;
  for (const Group& group : graph.groups()) {
    if (group.layer == "loss") break;
    if (shown.empty() || shown.back().name != group.layer) {
      shown.push_back({group.layer, group.op, {}});
      has_parameter = false;
    }
    if (!group.parameters.empty() && !std::exchange(has_parameter, true)) shown.back().type = group.op;
    const Node& first = graph.nodes()[group.nodes.front()];
    if (const auto own = graph.parameter_groups().find(first.inputs.back());
        first.signature.is_product() && own != graph.parameter_groups().end()) {
      const std::string& owner = graph.groups()[own->second.follows].layer;
      if (owner != group.layer) shown.back().tie = owner;
    }
    const TensorInfo& output = graph.tensor(graph.nodes()[group.nodes.back()].outputs.front());
    if (!output.shape.empty())
      shown.back().output.assign(output.shape.begin() + (output.is_batched() ? 1 : 0), output.shape.end());
  }
  return shown;
}

}  // namespace

void run_show(const Options& options) {
  const Model model = choose_model(options);
  if (options.graph) return fmt::print("{}", to_string(*graphs_of(model).planned().graph));
  const Network network = build_network(model, model.recipe.batch, Mode::Evaluation);
  if (options.yaml) return fmt::print("{}", format_yaml(model.file));

  Json result = {{"name", model.name}, {"input", model.input}, {"parameters", network.graph->parameter_count()}};
  Table table({"layer", "type", "output", "weight", "parameters"}, 4);
  for (const ShownLayer& layer : model.architecture ? built_layers(*network.graph) : listed_layers(model)) {
    Json tensors = Json::object();
    std::string weight;
    int64_t count = 0;
    for (const Parameter& parameter : network.parameters) {
      if (parameter.layer != layer.name || parameter.is_constant) continue;
      if (count == 0) weight = to_string(parameter.shape);
      tensors[parameter.name] = parameter.shape;
      count += parameter.learned ? volume(parameter.shape) : 0;
    }
    result["layers"].push_back({{"name", layer.name},
                                {"type", layer.type},
                                {"output", layer.output},
                                {"parameters", count},
                                {"tensors", tensors}});
    if (!layer.tie.empty()) {
      result["layers"].back()["tie"] = layer.tie;
      weight = "tied to " + layer.tie;
    }
    table.add({layer.name, layer.type, to_string(layer.output), weight, count > 0 ? format_count(count) : ""});
  }
  if (options.json) return print_json(result);
  std::vector<std::string> inputs;
  for (const Architecture::Input& input : model.architecture.value_or(Architecture()).inputs)
    inputs.push_back(printable(input.name) + " " + to_string(input.shape));
  fmt::print("{}: input {}, {} parameters\n\n{}", printable(model.name),
             inputs.empty() ? to_string(model.input) : fmt::to_string(fmt::join(inputs, " and ")),
             format_count(network.graph->parameter_count()), table.format());
}

}  // namespace soybean
