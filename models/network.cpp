#include "models/network.h"

#include <fnmatch.h>

#include "data/batch.h"
#include "engine/core/error.h"
#include "engine/core/random.h"
#include "engine/graph/autograd.h"
#include "ops/loss/cross_entropy.h"

namespace soybean {

NetworkBuilder::NetworkBuilder(Shape input, int64_t batch, Mode mode, const std::vector<std::string>& frozen)
    : network_{std::make_unique<Graph>(), {}, {}}, mode_(mode), frozen_(frozen) {
  input.insert(input.begin(), batch);
  values_.push_back(network_.graph->input(std::string(kSamplesInput), input));
}

Tensor NetworkBuilder::add(const Layer& layer) {
  layer_ = &layer;
  network_.graph->begin_layer(layer.name);
  if (layer.keys.find("out") != nullptr) {
    for (auto earlier = network_.parameters.rbegin(); earlier != network_.parameters.rend() && earlier->follows_classes;
         ++earlier) {
      earlier->follows_classes = false;
    }
  }
  Tensors inputs;
  for (const int input : layer.inputs) inputs.push_back(values_.at(input + 1));
  const Shape shape = values_.emplace_back(layer.build(inputs, *this)).shape();
  network_.outputs.emplace_back(shape.begin() + 1, shape.end());
  return values_.back();
}

Tensor NetworkBuilder::parameter(const std::string& role, const Shape& shape, double deviation, double mean) {
  const bool constant = layer_->constants.contains(role);
  return declare({layer_->name_of(role), network_.outputs.size(), shape, deviation, mean, !constant, true, constant});
}

Tensor NetworkBuilder::statistic(const std::string& role, const Shape& shape, double value) {
  return declare({layer_->name_of(role), network_.outputs.size(), shape, 0, value, false, true});
}

// A pattern freezes the parameters that it matches, and those of the layers that it matches.
Tensor NetworkBuilder::declare(Parameter parameter) {
  const Tensor tensor = network_.graph->parameter(parameter.name, parameter.shape, parameter.learned);
  for (const std::string& pattern : frozen_) {
    if (fnmatch(pattern.c_str(), parameter.name.c_str(), 0) != 0 &&
        fnmatch(pattern.c_str(), layer_->name.c_str(), 0) != 0)
      continue;
    matched_.insert(pattern);
    frozen_ids_.insert(tensor.id());
  }
  network_.parameters.push_back(std::move(parameter));
  return tensor;
}

Tensors NetworkBuilder::trained_parameters() const {
  for (const std::string& pattern : frozen_) {
    if (matched_.contains(pattern)) continue;
    std::vector<std::string> names;
    for (const Parameter& parameter : network_.parameters) names.push_back(parameter.name);
    throw InputError("--freeze or train.freeze: '{}' matches no parameter; {}", pattern, suggest(pattern, names));
  }
  Tensors trained;
  for (const int id : network_.graph->tensors_of(TensorKind::Parameter)) {
    if (network_.graph->tensor(id).learned && !frozen_ids_.contains(id)) trained.emplace_back(*network_.graph, id);
  }
  return trained;
}

Network build_network(const Model& model, int64_t batch, Mode mode) {
  NetworkBuilder builder(model.input, batch, mode, model.frozen);
  Network& network = builder.network();
  network.imported = model.imported;
  Graph& graph = *network.graph;
  Tensor x;
  for (const Layer& layer : model.layers) {
    try {
      x = builder.add(layer);
    } catch (const InputError& error) {
      throw InputError("{}: {} '{}': {}", layer.origin, layer.type, layer.name, error.what());
    }
  }
  if (network.outputs.back().size() != 1) {
    throw InputError(
        "{}: the last layer, '{}', gives shape {}, but the loss takes one score per class, [classes]; end "
        "with a flatten or linear layer",
        model.layers.back().origin, model.layers.back().name, to_string(network.outputs.back()));
  }
  if (mode == Mode::Prediction) {
    if (graph.nodes().empty()) throw InputError("{} computes nothing: add a conv or linear layer", model.name);
    graph.add_result(x);
    return std::move(network);
  }

  graph.begin_layer("loss");
  const Tensor loss = softmax_cross_entropy(
      x, graph.input(std::string(kLabelsInput), TensorType{{batch}, ElementType::Int32, {}, {IndexRole::Batch}}));
  graph.add_result(loss);
  if (mode == Mode::Evaluation) {
    graph.add_result(label_rank(loss));
    return std::move(network);
  }
  const Tensors trained = builder.trained_parameters();
  if (trained.empty()) {
    throw InputError("{} has nothing to train: {}", model.name,
                     network.parameters.empty() ? "add a conv or linear layer" : "every parameter is frozen");
  }
  backward(loss, trained, [&](Tensor parameter, Tensor gradient) {
    std::visit([&](const auto& optimizer) { update(optimizer, parameter, gradient); }, model.optimizer);
  });
  return std::move(network);
}

HostTensor initial_value(const Parameter& parameter, uint64_t seed) {
  HostTensor value(parameter.shape);
  if (parameter.deviation > 0) {
    Random(seed)
        .fork("weights")
        .fork(parameter.name)
        .fill_normal(value.values, static_cast<float>(parameter.deviation));
  }
  if (parameter.mean != 0) {
    for (float& element : value.values) element += static_cast<float>(parameter.mean);
  }
  return value;
}

}  // namespace soybean
