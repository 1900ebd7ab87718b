#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "data/preprocessing.h"
#include "engine/core/host_tensor.h"
#include "engine/core/yaml.h"
#include "models/architecture.h"
#include "models/layer.h"
#include "models/loss.h"
#include "models/lr_schedule.h"
#include "models/recipe.h"

namespace soybean {

/// What an ONNX file gives.
struct ImportedModel {
  Shape input;
  /// One sample as the file takes it, and whether that is [h, w, c].
  Shape own_input;
  bool channels_last = false;
  /// A file that we exported has its classes' names, and its `data:` section as YAML.
  std::vector<std::string> classes = {};
  std::string data = {};
  /// And the type of its loss, unless that is cross-entropy.
  std::string loss = {};
  /// The ways in which training it will differ from training the model that it was made from.
  std::vector<std::string> warnings = {};
  /// The files that have its external data, from its own folder.
  std::vector<std::string> data_files = {};
  /// Its graph, with a head for so many classes if that is given.
  std::function<Architecture(std::optional<int64_t> classes)> architecture = {};
  /// "Softmax" or "LogSoftmax" if the file ends in one, which the graph leaves out.
  std::string last_softmax = {};
};

/// What a checked model file gives: layers, each reading earlier ones, or else an architecture; and how to train it.
struct Model {
  std::string name;
  /// One sample's: [c, h, w] or [features]. A language model's is [tokens].
  Shape input;
  std::vector<Layer> layers;

  Recipe recipe;
  int64_t epochs = 1;
  double lr = 1e-3;

  LrSchedule schedule;
  Loss loss;
  /// The held-out score by which the best weights are kept: "val_accuracy", "val_loss", or empty for none.
  std::string keep_best;
  /// The run ends after so many epochs without a better score; 0 for never.
  int64_t patience = 0;
  Preprocessing preprocessing;

  /// The file that it was read from, with every override applied.
  YamlNode file;
  /// Null unless that names an ONNX file.
  std::shared_ptr<const ImportedModel> imported;

  std::optional<Architecture> architecture;
  /// Whether a language model takes a mask with its tokens.
  bool is_padded = false;

  bool is_language() const { return architecture && architecture->language; }
  bool takes_samples() const { return !architecture || (!architecture->language && architecture->inputs.empty()); }
  const Architecture::HuggingFace* hugging_face() const {
    return architecture && architecture->hugging_face ? &*architecture->hugging_face : nullptr;
  }

  /// The names that an ONNX file or a config gives its classes.
  std::vector<std::string> class_names() const {
    return imported ? imported->classes : architecture ? architecture->classes : std::vector<std::string>();
  }
};

}  // namespace soybean
