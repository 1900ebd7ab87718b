#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/classifier.h"
#include "models/weights.h"
#include "train/model_graphs.h"

namespace soybean {

/// A model and what is changed in it, under the names of the programs' flags.
struct ModelChoice {
  /// A built-in name, a YAML file or an ONNX file.
  std::string model;
  std::optional<int64_t> batch;
  std::optional<int64_t> epochs;
  std::optional<std::string> lr;
  /// Each override is KEY=VALUE.
  std::vector<std::string> overrides;
  std::vector<std::string> freeze;
  /// A number, or "auto".
  std::optional<std::string> classes;
  std::optional<std::string> weights;
  /// A built-in name or a file, whose settings replace the model's before all the others do.
  std::optional<std::string> recipe;
  /// Whether `model` was given as a run's folder.
  bool is_run = false;
  std::optional<int64_t> context;
};

// Each throws InputError.

/// If `model` is a run's folder, makes it that run's model file, and uses the run's weights unless others are given. If
/// it is a Hugging Face model's folder, makes it that model's config.
void open_run_folder(ModelChoice& choice);

/// The model with every change made, except `--classes auto`, which only a run with data may have.
Model choose_model(const ModelChoice& choice, bool has_data = false);

/// Keeps its frozen parameters in 16 bits, if all the weights that it starts from have that type.
Model with_frozen_type(Model model, const ModelChoice& choice);

/// Throws InputError for an ONNX file with one output, as made for a sigmoid, unless --classes or the loss allows for
/// that.
void refuse_one_score(const Model& model);

/// The file in --weights, or else the weights of a Hugging Face folder.
std::optional<std::string> weights_file_of(const ModelChoice& choice, const Model& model);

StartingWeights choose_weights(const ModelChoice& choice, const Model& model, const Network& network, uint64_t seed);

inline ModelGraphs graphs_of(const Model& model) { return {define_classifier(model), model.recipe}; }

}  // namespace soybean
