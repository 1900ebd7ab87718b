#include "models/classifier.h"

#include <memory>

#include "engine/core/error.h"
#include "models/layer_context.h"
#include "ops/loss/cross_entropy.h"
#include "ops/loss/losses.h"

namespace soybean {
namespace {

Tensor add_samples(Builder& builder, const Shape& input) {
  return builder.input(kSamplesInput, input, {.order = StorageOrder::ChannelsLast, .roles = {IndexRole::Channel}});
}

/// `values` has the input and the outputs of the `earlier` layers, and gains this one's.
Shape build_layer(Builder& builder, const Layer& layer, std::span<const Layer> earlier,
                  const std::shared_ptr<const ImportedModel>& imported, Tensors& values) {
  builder.layer(layer.name);
  builder.pin(layer.split, layer.describe());
  Tensors inputs;
  for (const int input : layer.inputs) inputs.push_back(values.at(input + 1));
  LayerContext context(builder, layer, layer.tie ? &earlier[*layer.tie] : nullptr, imported);
  const Shape shape = values.emplace_back(layer.op.build(inputs, context)).shape();
  return {shape.begin() + 1, shape.end()};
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

}  // namespace

ModelDefinition define_classifier(const Shape& input, const std::function<Tensor(Tensor, Builder&)>& forward,
                                  std::optional<Loss::Kind> loss) {
  return [=](Builder& builder) {
    const Tensor scores = forward(add_samples(builder, input), builder);
    if (!scores || (!loss && scores.shape().size() != 2)) {
      throw InputError("the model must return scores[n, classes], but returned {}",
                       scores ? "shape " + to_string(scores.shape()) : "no tensor");
    }
    if (!builder.predicting()) builder.loss(add_loss(builder, scores, loss));
    if (!builder.training()) builder.result(kScoresResult, scores);
  };
}

ModelDefinition define_classifier(const Model& model) {
  const auto forward = [layers = model.layers, imported = model.imported, kind = model.loss.kind](Tensor samples,
                                                                                                  Builder& builder) {
    Tensors values = {samples};
    Shape last;
    for (const Layer& layer : layers) {
      try {
        last = build_layer(builder, layer, layers, imported, values);
      } catch (const InputError& error) {
        throw InputError("{}: {}", layer.describe(), error.what());
      }
    }
    if (last.size() == 1 || kind != Loss::Kind::CrossEntropy) return values.back();
    throw InputError(
        "{}: the last layer, '{}', gives shape {}, but the loss takes one score per class, [classes]; end "
        "with a flatten or linear layer",
        layers.back().origin, layers.back().name, to_string(last));
  };
  return define_classifier(model.input, forward, takes_targets(model) ? std::optional(model.loss.kind) : std::nullopt);
}

Network build_network(const Model& model, int64_t batch, Mode mode) {
  return build_network(define_classifier(model), model.recipe, {mode, batch});
}

ShapeInference::ShapeInference(const Shape& input) {
  Builder builder(state_);
  values_.push_back(add_samples(builder, input));
}

void ShapeInference::add(const Layer& layer, std::span<const Layer> earlier) {
  Builder builder(state_);
  outputs_.push_back(build_layer(builder, layer, earlier, nullptr, values_));
}

std::vector<Shape> layer_outputs(const Model& model) {
  ShapeInference shapes(model.input);
  for (const Layer& layer : model.layers) shapes.add(layer, model.layers);
  return shapes.outputs();
}

}  // namespace soybean
