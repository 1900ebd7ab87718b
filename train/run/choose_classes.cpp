#include "train/run/choose_classes.h"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>
#include <cmath>
#include "engine/core/text.h"
#include "models/classifier.h"
#include "models/yaml/model_file.h"
#include "ops/loss/cross_entropy.h"
#include "ops/loss/label_losses.h"

namespace soybean {

namespace {

/// One output under bce tells two classes apart.
int64_t classes_for(const Model& model) {
  const int64_t outputs = class_count(model);
  return model.loss.kind == Loss::Kind::Bce && outputs == 1 ? 2 : outputs;
}

void check_position_labels(const Dataset& data, const Model& model) {
  if (model.is_language() || data.size() == Dataset::kEndless) return;
  const Shape shape = label_shape(model);
  if (std::ssize(data.target(0)) != volume(shape))
    throw InputError(
        "{} must have a label for each position of the model's output. Give them as y in arrays, in the shape {} for "
        "each sample.",
        data.source(), to_string(shape));
  const auto classes = static_cast<float>(class_count(model));
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    for (const float label : data.target(sample)) {
      if ((label >= 0 && label < classes && label == std::floor(label)) || label == ops::kIgnoredLabel) continue;
      throw InputError(
          "{}: sample {} has the label {}, but the model's classes are 0 to {}. Pass --classes auto, or make it -100 "
          "to be ignored.",
          data.source(), sample, label, classes - 1);
    }
  }
}

}  // namespace

int64_t classes_of(const DataParts& data, const Model& model) {
  if (model.loss.per_position) {
    float largest = 0;
    for (int64_t sample = 0; sample < data.train->size() && !model.is_language(); ++sample)
      largest = std::max(largest, std::ranges::max(data.train->target(sample)));
    return static_cast<int64_t>(std::min<float>(largest, kMaxClasses)) + 1;
  }
  if (!data.train->target(0).empty()) return std::ssize(data.train->target(0));
  const int64_t classes = !data.classes.empty()
                              ? std::ssize(data.classes)
                              : std::max(count_classes(*data.train, kMaxClasses),
                                         data.held_out ? count_classes(*data.held_out, kMaxClasses) : 0);
  return classes == classes_for(model) ? class_count(model) : classes;
}

std::vector<std::string> numbered_classes(const DataChoice& choice, DataParts& data, int64_t outputs) {
  const std::vector<int64_t> numbers = numbers_in(data.classes);
  if (numbers.empty() || choice.text_order) return {};
  // They count from 1 if the last would otherwise have no output.
  const int64_t first = std::ranges::max(numbers) == outputs ? 1 : 0;
  if (std::ranges::min(numbers) < first || std::ranges::max(numbers) > outputs) return {};
  std::vector<std::string> names(outputs);
  for (int64_t i = 0; i < outputs; ++i) names[i] = std::to_string(first + i);
  for (size_t i = 0; i < numbers.size(); ++i) names[numbers[i] - first] = data.classes[i];
  if (!std::equal(data.classes.begin(), data.classes.end(), names.begin())) {
    data.warnings.push_back(
        fmt::format("the weights have no class names, so the class '{}' is taken for output {}, and so on by number. "
                    "If they were trained on such folders by torchvision, which sorts them as text, pass --text-order.",
                    data.classes.back(), numbers.back() - first));
  }
  return names;
}

void check_answers(const Dataset& data, const Model& model) {
  if (model.loss.per_position) return check_position_labels(data, model);
  const Shape output = output_shape(model);
  if (const auto targets = std::ssize(data.target(0)); targets > 0) {
    if (targets == volume(output)) return;
    throw InputError(
        "{} has {} for each sample, and the model's output has shape {}. Pass --classes auto, or mend the data.",
        data.source(), plural(targets, "target"), to_string(output));
  }
  if (data.size() != Dataset::kEndless && (model.loss.is_regression() || output.size() > 1)) {
    throw InputError(
        "{} has classes, but the loss {} needs numbers in the shape {}. Give them as y in arrays, or as columns of a "
        "CSV file.",
        data.source(), model.loss.name(), to_string(output));
  }
  check_labels(data, classes_for(model));
}

Model with_balanced_weights(Model model, const Dataset& data) {
  std::vector<double> weights(class_count(model));
  for (int64_t sample = 0; sample < data.size() && data.size() != Dataset::kEndless; ++sample)
    ++weights[data.label(sample)];
  const auto present = std::ssize(weights) - std::ranges::count(weights, 0);
  for (double& weight : weights)
    weight = weight > 0 ? static_cast<double>(data.size()) / (static_cast<double>(present) * weight) : 1;
  model.loss.class_weights = std::move(weights);
  return model;
}

void adopt_classes(DataParts& data, const std::vector<std::string>& stored, bool strict) {
  const std::set<std::string> known(stored.begin(), stored.end());
  const auto other = std::find_if(data.classes.begin(), data.classes.end(),
                                  [&](const std::string& name) { return !known.contains(name); });
  if (stored.empty() || (other != data.classes.end() && !strict)) return;
  // A table may have columns beside its targets.
  if (other != data.classes.end() && data.train->target(0).empty()) {
    throw InputError(
        "{} has the class '{}', which the weights lack. Pass --classes auto to train them on the data's own classes.",
        data.train->source(), *other);
  }
  for (std::unique_ptr<Dataset>* part : {&data.train, &data.held_out}) {
    if (*part) *part = match_classes(std::move(*part), data.classes, stored, "the weights");
  }
  data.classes = stored;
}

void check_classes(const DataChoice& choice, DataParts& data, const Model& model) {
  if (model.loss.is_regression()) check_answers(*data.train, model);
  const int64_t outputs = classes_for(model);
  const int64_t named = std::ssize(data.classes);
  const std::string counts = fmt::format("{} has {} classes, and the model {}. Pass --classes auto to make them equal.",
                                         choice.data, named, outputs);
  if (named > outputs) throw InputError("{}", counts);
  if (named > 0 && named < outputs) data.warnings.push_back(counts);
  if (named == 1 && data.train->target(0).empty())
    data.warnings.push_back(
        fmt::format("{} has only the class '{}', so there is nothing to learn", choice.data, data.classes[0]));
  // Where the training labels are plain numbers, folders that are named by numbers mean those.
  std::vector<std::string> known = data.classes;
  if (const std::vector<int64_t> numbers = numbers_in(data.held_out_classes);
      named == 0 && !numbers.empty() && std::ranges::max(numbers) < outputs) {
    known.resize(outputs);
    for (size_t i = 0; i < numbers.size(); ++i) known[numbers[i]] = data.held_out_classes[i];
  }
  const int64_t held_out_named = std::ssize(data.held_out_classes);
  if (known.empty() && held_out_named > 0 && held_out_named != outputs) {
    throw InputError(
        "{} has {} classes, and the model {}, and nothing says which is which. Give --val a folder for every class.",
        *choice.val, held_out_named, outputs);
  }
  if (!data.held_out_classes.empty())
    data.held_out = match_classes(std::move(data.held_out), data.held_out_classes, known, "the weights");
  check_answers(*data.train, model);
  if (data.held_out) check_answers(*data.held_out, model);
}

}  // namespace soybean
