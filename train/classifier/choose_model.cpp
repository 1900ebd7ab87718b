#include "train/classifier/choose_model.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "models/yaml/model_file.h"
#include "ops/loss/cross_entropy.h"
#include "train/classifier/run_files.h"

namespace soybean {
void open_run_folder(ModelChoice& choice) {
  const std::filesystem::path folder = choice.model;
  std::error_code ignored;
  if (built_in_models().contains(choice.model) || !is_directory(folder, ignored)) return;
  if (!exists(folder / kConfigFile, ignored)) {
    throw InputError("{} is a folder with no {}, so it is not a run's; give a model's name or file{}", choice.model,
                     kConfigFile, exists(folder / kWeightsFile, ignored) ? ", and this folder as --weights" : "");
  }
  choice.model = folder / kConfigFile;
  choice.is_run = true;
  for (const char* file : {kWeightsFile, kCheckpointFile}) {
    if (!choice.weights && exists(folder / file, ignored)) choice.weights = folder / file;
  }
}

namespace {

YamlNode with_flags(YamlNode file, const ModelChoice& choice) {
  if (choice.recipe) apply_recipe(file, *choice.recipe);
  for (const std::string& text : choice.overrides) {
    const size_t equals = text.find('=');
    if (equals == std::string::npos || equals + 1 == text.size()) {
      throw InputError("--set {}: give KEY=VALUE, as in --set train.optimizer.momentum=0.8", text);
    }
    override_setting(file, text.substr(0, equals), text.substr(equals + 1), "--set " + text);
  }
  if (choice.batch) override_yaml(file, "train.batch", std::to_string(*choice.batch), "--batch");
  if (choice.epochs) override_yaml(file, "train.epochs", std::to_string(*choice.epochs), "--epochs");
  if (choice.lr) override_setting(file, "train.optimizer.lr", *choice.lr, "--lr");
  if (!choice.freeze.empty()) {
    override_yaml(file, "train.freeze", "[]", "--freeze");
    for (const std::string& pattern : choice.freeze) {
      file.find("train")->find("freeze")->items.push_back({YamlNode::Kind::Scalar, "--freeze", "", pattern, {}});
    }
  }
  return file;
}

}  // namespace

Model choose_model(const ModelChoice& choice, bool has_data) {
  YamlNode file = open_model_file(choice.model);
  Model model = read_model(with_flags(file, choice));
  if (model.imported && !model.imported->data.empty() && file.find("data") == nullptr) {
    // A flag that sets one key of an export's preprocessing leaves the others.
    override_yaml(file, "data", model.imported->data, choice.model + "'s metadata");
    model = read_model(with_flags(file, choice), model.imported);
  }

  if (!choice.classes || (choice.classes == "auto" && has_data)) return model;
  if (choice.classes == "auto") throw InputError("--classes auto needs real data to count them in; give a number");
  const int64_t classes = parse_integer(*choice.classes).value_or(0);
  if (classes < 1 || classes > kMaxClasses) {
    throw InputError("--classes must be auto or a whole number from 1 to {}, not '{}'", kMaxClasses, *choice.classes);
  }
  return with_classes(model, classes);
}

void refuse_one_score(const Model& model) {
  if (!model.imported || model.loss.kind != Loss::Kind::CrossEntropy || class_count(model) > 1 ||
      model.file.find("classes") != nullptr)
    return;
  throw InputError(
      "{} gives one number for each sample, and a softmax needs a score for each class. For a yes-or-no "
      "model, pass --set train.loss=bce, or train it with --classes 2.",
      model.name);
}

StartingWeights choose_weights(const ModelChoice& choice, const Network& network, uint64_t seed) {
  if (!choice.weights) return {network, seed};
  return {network, seed, *choice.weights, choice.classes.has_value()};
}

}  // namespace soybean
