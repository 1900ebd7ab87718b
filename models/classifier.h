#pragma once

#include <functional>
#include <vector>

#include "data/fields.h"
#include "models/model.h"
#include "models/network.h"

namespace soybean {

// A classifier's function takes samples[n, ...] and, unless it predicts, what they should give. That is int32 labels[n]
// for plain cross-entropy, and for any other loss float32 targets in the shape of its output. Outside training it gives
// that output, its scores. A loss per position takes labels[n, ...], and a model may take fields in place of samples.
inline constexpr const char* kSamplesInput = "samples";
inline constexpr const char* kLabelsInput = "labels";
inline constexpr const char* kTargetsInput = "targets";
inline constexpr const char* kScoresResult = "scores";

/// The function of a classifier whose samples have shape `input`, and whose `forward` gives their scores. With a
/// `loss`, it takes targets.
ModelDefinition define_classifier(const Shape& input,
                                  const std::function<Tensor(Tensor samples, Builder& builder)>& forward,
                                  std::optional<Loss::Kind> loss = {});
/// That of a model file. Its errors have the layer and its line.
ModelDefinition define_classifier(const Model& model);
/// Adds the inputs and the ops of an architecture that is no language model, and returns its scores.
Tensor add_architecture(Builder& builder, const Model& model);

/// The graph of a step in one micro-batch.
Network build_network(const Model& model, int64_t batch, Mode mode = Mode::Training);

/// The shape of one sample after each layer of a model that has been built.
std::vector<Shape> layer_outputs(const Model& model);

/// That of one sample's scores, and for a loss per position that of its labels.
Shape output_shape(const Model& model);
Shape label_shape(const Model& model);

int64_t class_count(const Model& model);

/// The inputs that data gives by name: the model's own if it takes no samples, and then any labels per position.
std::vector<Field> fields_of(const Model& model);

}  // namespace soybean
