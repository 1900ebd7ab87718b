#include "models/classifier.h"

#include <algorithm>

#include "engine/core/error.h"
#include "models/yaml/layer_context.h"
#include "ops/loss/cross_entropy.h"
#include "ops/loss/losses.h"
#include "ops/ops.h"

namespace soybean {
namespace {

Tensor add_samples(Builder& builder, const Shape& input) {
  return builder.input(kSamplesInput, input, {.order = StorageOrder::ChannelsLast, .roles = {IndexRole::Channel}});
}

Tensor add_loss(Builder& builder, Tensor scores, std::optional<Loss::Kind> loss) {
  builder.layer("loss");
  if (!loss) return softmax_cross_entropy(scores, builder.input(kLabelsInput, {}, {.type = ElementType::Int32}));
  const Shape shape = scores.shape();
  constexpr std::array kFunctions = {soft_cross_entropy, mse_loss, l1_loss, binary_cross_entropy_with_logits};
  return kFunctions[static_cast<size_t>(*loss)](
      scores, builder.input(kTargetsInput, {shape.begin() + 1, shape.end()},
                            {.order = unmarked_order(static_cast<int>(shape.size()))}));
}

bool takes_targets(const Model& model) {
  const Loss& loss = model.loss;
  return loss.kind != Loss::Kind::CrossEntropy || loss.label_smoothing > 0 || !loss.class_weights.empty() ||
         loss.balanced || model.preprocessing.mixing.is_on();
}

/// A mean over the labels that are not ignored.
void add_position_loss(Builder& builder, Tensor scores) {
  builder.layer("loss");
  Shape shape = scores.shape();
  const auto dim = static_cast<int>(1 + Loss::class_dim(shape.size() - 1));
  shape.erase(shape.begin() + dim);
  const Tensor labels = builder.input(kLabelsInput, {shape.begin() + 1, shape.end()}, {.type = ElementType::Int32});
  builder.loss(ops::label_losses(scores, labels, dim), labels);
}

void add_ending(Builder& builder, Tensor scores, std::optional<Loss::Kind> loss, bool per_position = false) {
  if (!scores || (!loss && !per_position && scores.shape().size() != 2)) {
    throw InputError("the model must return scores[n, classes], but returned {}",
                     scores ? "shape " + to_string(scores.shape()) : "no tensor");
  }
  if (!builder.predicting())
    per_position ? add_position_loss(builder, scores) : builder.loss(add_loss(builder, scores, loss));
  if (!builder.training()) builder.result(kScoresResult, scores);
}

/// Returns the model's input, and then each layer's output.
Tensors build_layers(Builder& builder, const Model& model) {
  Tensors values = {add_samples(builder, model.input)};
  for (const Layer& layer : model.layers) {
    builder.layer(layer.name);
    builder.pin(layer.split, layer.describe());
    Tensors inputs;
    for (const int input : layer.inputs) inputs.push_back(values.at(input + 1));
    LayerContext context(builder, layer, layer.tie ? &model.layers[*layer.tie] : nullptr);
    try {
      values.push_back(layer.op(inputs, context));
    } catch (const InputError& error) {
      throw InputError("{}: {}", layer.describe(), error.what());
    }
  }
  return values;
}

Shape one_sample_of(Tensor x) {
  const Shape shape = x.shape();
  return {shape.begin() + 1, shape.end()};
}

Tensor add_layers(Builder& builder, const Model& model) {
  const Tensors values = build_layers(builder, model);
  const Shape last = one_sample_of(values.back());
  if (last.size() == 1 || model.loss.kind != Loss::Kind::CrossEntropy || model.loss.per_position) return values.back();
  throw InputError(
      "{}: the last layer, '{}', gives shape {}, but the loss takes one score per class, [classes]; end with a flatten "
      "or linear layer, or set train.loss.per_position",
      model.layers.back().origin, model.layers.back().name, to_string(last));
}

/// An ONNX file's last softmax gives way only to a loss that takes scores.
Tensor with_last_softmax(Tensor scores, const Model& model) {
  if (!model.imported || model.imported->last_softmax.empty() || !model.loss.is_regression()) return scores;
  const auto dim = static_cast<int>(1 + Loss::class_dim(scores.shape().size() - 1));
  return model.imported->last_softmax == "Softmax" ? ops::softmax(scores, dim) : ops::log_softmax(scores, dim);
}

void add_language_model(Builder& builder, const Model& model) {
  const auto tokens = [&](const char* name) {
    return builder.input(name, model.input, {.type = ElementType::Int32, .roles = {IndexRole::Sequence}});
  };
  const Tensor hidden =
      model.architecture->forward({tokens(kTokensField), model.is_padded ? tokens(kMaskField) : Tensor()}, builder);
  const Tensor head = model.architecture->language->head(builder);
  if (builder.predicting()) return builder.result(kScoresResult, linear(hidden, head));
  const Tensor labels = tokens(kLabelsField);
  const Tensor losses = ops::head_losses(hidden, head, labels);
  builder.layer("loss");
  builder.loss(losses, labels);
}

}  // namespace

Tensor add_architecture(Builder& builder, const Model& model) {
  Tensors inputs;
  for (const auto& [name, shape, type] : model.architecture->inputs)
    inputs.push_back(builder.input(name, shape, {.type = type}));
  return model.architecture->forward(inputs.empty() ? Tensors{add_samples(builder, model.input)} : inputs, builder);
}

ModelDefinition define_classifier(const Shape& input, const std::function<Tensor(Tensor, Builder&)>& forward,
                                  std::optional<Loss::Kind> loss) {
  return [=](Builder& builder) { add_ending(builder, forward(add_samples(builder, input), builder), loss); };
}

ModelDefinition define_classifier(const Model& model) {
  return [model](Builder& builder) {
    if (model.is_language()) return add_language_model(builder, model);
    const Tensor scores = model.architecture ? add_architecture(builder, model) : add_layers(builder, model);
    add_ending(builder, with_last_softmax(scores, model),
               takes_targets(model) ? std::optional(model.loss.kind) : std::nullopt, model.loss.per_position);
  };
}

Network build_network(const Model& model, int64_t batch, Mode mode) {
  return build_network(define_classifier(model), model.recipe, {mode, batch});
}

std::vector<Shape> layer_outputs(const Model& model) {
  Builder::State state{{Mode::Prediction}};
  Builder builder(state);
  const Tensors values = build_layers(builder, model);
  std::vector<Shape> outputs;
  std::transform(values.begin() + 1, values.end(), std::back_inserter(outputs), one_sample_of);
  return outputs;
}

Shape output_shape(const Model& model) {
  if (!model.architecture) return layer_outputs(model).back();
  if (model.is_language()) return {model.input[0], model.architecture->language->vocabulary};
  Builder::State state{{Mode::Prediction}};
  Builder builder(state);
  return one_sample_of(add_architecture(builder, model));
}

int64_t class_count(const Model& model) {
  const Shape output = output_shape(model);
  return output[model.loss.per_position ? Loss::class_dim(output.size()) : 0];
}

Shape label_shape(const Model& model) {
  Shape shape = output_shape(model);
  shape.erase(shape.begin() + static_cast<int>(Loss::class_dim(shape.size())));
  return shape;
}

std::vector<Field> fields_of(const Model& model) {
  std::vector<Field> fields;
  if (model.takes_samples() && !model.loss.per_position) return fields;
  const Network network = build_network(model, 1, Mode::Evaluation);
  for (const TensorInfo& input : network.graph->tensors()) {
    const bool is_own = model.architecture &&
                        std::ranges::count(model.architecture->inputs, input.name, &Architecture::Input::name) > 0;
    if (input.kind == TensorKind::Input && (is_own || (input.element == ElementType::Int32 && model.loss.per_position)))
      fields.push_back(
          {input.name, {input.shape.begin() + 1, input.shape.end()}, input.element == ElementType::Int32, input.limit});
  }
  return fields;
}

}  // namespace soybean
