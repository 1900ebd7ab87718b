#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/table.h"
#include "engine/core/text.h"
#include "engine/graph/print.h"
#include "train/classifier/choose_model.h"

namespace soybean {

void run_show(const Options& options) {
  const Model model = choose_model(options);
  if (options.graph) return fmt::print("{}", to_string(*graphs_of(model).planned().graph));
  const Network network = build_network(model, model.recipe.batch, Mode::Evaluation);
  if (options.yaml) return fmt::print("{}", format_yaml(model.file));

  const std::vector<Shape> outputs = layer_outputs(model);
  Json result = {{"name", model.name}, {"input", model.input}, {"parameters", network.graph->parameter_count()}};
  Table table({"layer", "type", "output", "weight", "parameters"}, 4);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const Layer& layer = model.layers[i];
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
                                {"type", layer.op.type},
                                {"output", outputs[i]},
                                {"parameters", count},
                                {"tensors", tensors}});
    if (layer.tie) {
      result["layers"].back()["tie"] = model.layers[*layer.tie].name;
      weight = "tied to " + model.layers[*layer.tie].name;
    }
    table.add({layer.name, layer.op.type, to_string(outputs[i]), weight, count > 0 ? format_count(count) : ""});
  }
  if (options.json) return print_json(result);
  fmt::print("{}: input {}, {} parameters\n\n{}", printable(model.name), to_string(model.input),
             format_count(network.graph->parameter_count()), table.format());
}

}  // namespace soybean
