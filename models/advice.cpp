#include "models/advice.h"

#include <fmt/ranges.h>
#include <cmath>

#include "engine/core/fields.h"
#include "models/classifier.h"
#include "models/yaml/training_keys.h"
#include "ops/kernels/form.h"

namespace soybean {
namespace {

bool only_moves(const Node& node) { return node.signature.flops_per_point() == 0 || node.signature.outputs()[0].alias; }

/// The pairs of a scale and a shift that a node applies, if that is all it does and they are fixed.
std::vector<double> fixed_rescaling(Graph& graph, const Node& node) {
  const Form form = form_of({graph, node.outputs.front()});
  if (node.op->name() == "affine") return form.settings;
  const TensorInfo& other = graph.tensor(node.inputs.back());
  if (!form.value || (form.kind != Form::Kind::Scale && other.kind != TensorKind::Constant)) return {};
  return {form.value(1, other.value) - form.value(0, other.value), form.value(0, other.value)};
}

/// Whether the model starts with a fixed scale or shift that suits levels from 0 to 255.
bool rescales_levels(const Model& model) {
  if (!model.takes_samples() || model.hugging_face() != nullptr) return false;
  const Network network = build_network(model, 1, Mode::Prediction);
  for (const Node& node : network.graph->nodes()) {
    if (only_moves(node) || form_of({*network.graph, node.outputs.front()}).kind == Form::Kind::Permute) continue;
    const std::vector<double> numbers = fixed_rescaling(*network.graph, node);
    if (numbers.empty()) return false;
    for (size_t i = 0; i < numbers.size(); i += 2) {
      if ((numbers[i] > 0 && numbers[i] < 0.02) || numbers[i + 1] < -50) return true;
    }
  }
  return false;
}

bool ends_in_sigmoid(const Model& model) {
  if (model.is_language() || model.hugging_face() != nullptr) return false;
  const Network network = build_network(model, 1, Mode::Prediction);
  const Graph& graph = *network.graph;
  const Node* last = &graph.producer(graph.results().front());
  while (only_moves(*last) && graph.tensor(last->inputs.front()).producer >= 0)
    last = &graph.producer(last->inputs.front());
  return last->op->name() == "sigmoid";
}

/// The layer of the first batch norm that trains on one value for each channel of a sample; empty if there is none.
std::string starved_batch_norm(const Model& model) {
  const Network network = build_network(model, 1);
  for (const Node& node : network.graph->nodes()) {
    if (node.op->name() != "batch_norm moments") continue;
    const Shape& shape = network.graph->tensor(node.inputs.front()).shape;
    if (volume(shape) == shape[1]) return network.graph->groups()[node.group].layer;
  }
  return "";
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
  if (!model.loss.is_regression() && ends_in_sigmoid(model)) {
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
  if (model.recipe.batch / model.recipe.microbatches > 1 || model.hugging_face() != nullptr) return advice;
  if (const std::string layer = starved_batch_norm(model); !layer.empty()) {
    advice.push_back(
        fmt::format("batch norm '{}' gets one value for each channel from a batch of 1, so its output is constant and "
                    "nothing before it learns. Raise --batch, lower train.microbatches or --freeze it.",
                    layer));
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
