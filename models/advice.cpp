#include "models/advice.h"

#include <fmt/ranges.h>
#include <cmath>

#include "engine/core/fields.h"
#include "models/classifier.h"
#include "models/yaml/training_keys.h"

namespace soybean {
namespace {

/// Whether the layers start with a fixed scale or shift that suits levels from 0 to 255.
bool rescales_levels(const Model& model) {
  for (const Layer& layer : model.layers) {
    if (layer.op.type == "transpose" || layer.op.type == "flatten" || layer.op.type == "pad") continue;
    if (layer.op.type != "affine") return false;
    const auto any = [&](const char* key, auto suits) {
      return layer.op.numbers.contains(key) && std::ranges::any_of(layer.op.numbers.at(key), suits);
    };
    if (any("scale", [](double x) { return x > 0 && x < 0.02; }) || any("shift", [](double x) { return x < -50; }))
      return true;
  }
  return false;
}

}  // namespace

std::vector<std::string> advice_on_pixels(const Model& model) {
  const Preprocessing& data = model.preprocessing;
  const double deviation = std::ranges::max(data.deviation);
  std::vector<std::string> advice;
  if (std::ranges::max(data.mean) > 1 || deviation > 2) {
    advice.push_back(
        fmt::format("data.mean [{}] and data.std [{}] look like levels from 0 to 255, but they apply to pixels from 0 "
                    "to 1. Divide them by 255.",
                    fmt::join(data.mean, ", "), fmt::join(data.deviation, ", ")));
  }
  if (deviation > 0.05 && rescales_levels(model)) {
    advice.emplace_back(
        "the model rescales pixels from 0 to 255 itself, but is given them from 0 to 1, so it sees nearly black "
        "images. Pass --set 'data={std: 0.00392157}', which is 1 / 255.");
  }
  return advice;
}

std::vector<std::string> advice_on_training(const Model& model) {
  std::vector<std::string> advice = model.imported ? model.imported->warnings : std::vector<std::string>();
  if (model.architecture) std::ranges::copy(model.architecture->warnings, std::back_inserter(advice));
  const auto last = std::find_if(model.layers.rbegin(), model.layers.rend(),
                                 [](const Layer& layer) { return layer.op.type != "flatten"; });
  if (last != model.layers.rend() && last->op.type == "sigmoid" && !model.loss.is_regression()) {
    advice.push_back(fmt::format(
        "the model ends in a sigmoid, and the loss takes {} of that, which hinders training. {} it without.",
        model.loss.kind == Loss::Kind::Bce ? "another" : "a softmax", model.imported ? "Export" : "Write"));
  }

  if (model.loss.kind == Loss::Kind::CrossEntropy && volume(output_shape(model)) == 1) {
    advice.emplace_back(
        "the model has one output, whose softmax is always 1. Pass --classes 2, or set train.loss to bce or mse.");
  }
  const YamlNode schedule = typed_map(Fields(model.file.find("train"), "train").find("schedule"));
  if (schedule.find("every_epochs") != nullptr && schedule.find("type") == nullptr)
    advice.emplace_back(
        "the schedule has no type, so the rate is constant and every_epochs is ignored. Add 'type: step'.");
  if (model.recipe.batch / model.recipe.microbatches > 1 || model.architecture) return advice;
  const std::vector<Shape> outputs = layer_outputs(model);
  const Network network = build_network(model, 1);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const Layer& layer = model.layers[i];
    const auto moves_statistics = [&](const Node& node) {
      return node.parameter >= 0 && network.graph->tensor(node.parameter).name == layer.name_of("running_mean");
    };
    if (volume(outputs[i]) > outputs[i].front() || std::ranges::none_of(network.graph->nodes(), moves_statistics))
      continue;
    advice.push_back(
        fmt::format("batch norm '{}' gets one value for each channel from a batch of 1, so its output is constant and "
                    "nothing before it learns. Raise --batch, lower train.microbatches or --freeze it.",
                    layer.name));
    break;
  }
  return advice;
}

std::vector<std::string> advice_on_fine_tuning(const Model& model) {
  const bool is_transformer = model.architecture && !model.imported;
  if (model.lr < (std::holds_alternative<Sgd>(model.recipe.optimizer) ? 0.05 : is_transformer ? 6e-4 : 0.005))
    return {};
  return {
      fmt::format("a learning rate of {} suits training from scratch, and will wipe out much of what the weights have "
                  "learnt. To fine-tune, {}.",
                  model.lr, is_transformer ? "use AdamW with --lr 5e-5" : "pass --recipe fine-tune or a lower --lr")};
}

}  // namespace soybean
