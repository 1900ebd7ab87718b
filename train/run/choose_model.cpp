#include "train/run/choose_model.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "models/hugging_face/folder.h"
#include "models/yaml/model_file.h"
#include "ops/loss/cross_entropy.h"
#include "train/run/run_files.h"

namespace soybean {
void open_run_folder(ModelChoice& choice) {
  const std::filesystem::path folder = choice.model;
  std::error_code ignored;
  if (built_in_models().contains(choice.model) || !is_directory(folder, ignored)) return;
  if (exists(folder / "adapter_config.json", ignored))
    throw InputError("{} has a PEFT adapter, which is not read. Save the model after merge_and_unload().",
                     choice.model);
  const auto is_a_runs = [&] {
    return exists(folder / kConfigFile, ignored) &&
           (!exists(folder / kHuggingFaceConfig, ignored) || exists(folder / kPlanFile, ignored));
  };
  if (!is_a_runs()) {
    if (!exists(folder / kHuggingFaceConfig, ignored)) {
      throw InputError(
          "{} is a folder with no {} or {}, so it is neither a run's nor a Hugging Face model's; give a model's name "
          "or file{}",
          choice.model, kConfigFile, kHuggingFaceConfig,
          exists(folder / kWeightsFile, ignored) ? ", and this folder as --weights" : "");
    }
    choice.model = folder / kHuggingFaceConfig;
    return;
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
  if (choice.context) override_yaml(file, "context", std::to_string(*choice.context), "--context");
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

  if (!choice.classes || (choice.classes == "auto" && has_data)) return with_frozen_type(std::move(model), choice);
  if (choice.classes == "auto") throw InputError("--classes auto needs real data to count them in; give a number");
  const int64_t classes = parse_integer(*choice.classes).value_or(0);
  if (classes < 1 || classes > kMaxClasses) {
    throw InputError("--classes must be auto or a whole number from 1 to {}, not '{}'", kMaxClasses, *choice.classes);
  }
  return with_frozen_type(with_classes(model, classes), choice);
}

Model with_frozen_type(Model model, const ModelChoice& choice) {
  const std::optional<std::string> path = weights_file_of(choice, model);
  // A run that resumes needs no such file.
  if (std::error_code ignored; model.recipe.frozen.empty() || !path || !std::filesystem::exists(*path, ignored))
    return model;
  const WeightsFile file(*path);
  std::set<std::string> types;
  for (const auto& [name, entry] : file.entries()) {
    if (SafetensorsFile::is_real(entry.dtype)) types.insert(entry.dtype);
  }
  if (types == std::set<std::string>{"BF16"}) model.recipe.frozen_type = ElementType::BFloat16;
  if (types == std::set<std::string>{"F16"}) model.recipe.frozen_type = ElementType::Float16;
  return model;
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

std::optional<std::string> weights_file_of(const ModelChoice& choice, const Model& model) {
  const Architecture::HuggingFace* source = model.hugging_face();
  return !choice.weights && source != nullptr && source->has_weights ? std::optional(source->folder.string())
                                                                     : choice.weights;
}

StartingWeights choose_weights(const ModelChoice& choice, const Model& model, const Network& network, uint64_t seed) {
  const std::optional<std::string> file = weights_file_of(choice, model);
  if (!file) return {network, seed};
  return {network, seed, *file, choice.classes || (!choice.weights && model.file.find("classes") != nullptr)};
}

}  // namespace soybean
