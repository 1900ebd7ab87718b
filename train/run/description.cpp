#include "train/run/description.h"

#include <fmt/ranges.h>
#include "engine/core/text.h"
#include "models/settings_words.h"
#include "models/yaml/model_file.h"

namespace soybean {
namespace {

constexpr const char* kFractionKey = "soybean.val_fraction";
constexpr const char* kHeldOutKey = "soybean.validation";

constexpr const char* kClassWeightsKey = "soybean.class_weights";

struct Mismatch {
  std::string path;
  std::string stored;
  std::string own;

  std::string warning() const {
    return fmt::format("the weights were trained with {} {}, and are given {}", path, stored, own);
  }
};

std::vector<Mismatch> mismatches(const Metadata& description, const Model& model) {
  std::vector<Mismatch> all;
  for (const auto& [path, own] : use_in_words(model)) {
    const auto stored = description.find(kSettingPrefix + path);
    if (stored != description.end() && stored->second != own) all.push_back({path, stored->second, own});
  }
  return all;
}

/// Whether an override is of the setting at `path`, of a part of it, or of a map that has it.
bool is_about(const std::string& text, const std::string& path) {
  const std::string key = text.substr(0, text.find('=')) + ".";
  return key.starts_with(path + ".") || (path + ".").starts_with(key);
}

}  // namespace

Metadata describe_run(const Model& model, std::optional<double> val_fraction, const std::string& held_out) {
  Metadata description;
  for (const auto& [path, value] : use_in_words(model)) description[kSettingPrefix + path] = value;
  if (val_fraction) description.insert({{kFractionKey, fmt::to_string(*val_fraction)}, {kHeldOutKey, held_out}});
  if (model.loss.balanced)
    description[kClassWeightsKey] = fmt::format("[{}]", fmt::join(model.loss.class_weights, ", "));
  return description;
}

std::optional<HeldOutFraction> held_out_fraction(const Metadata& description) {
  if (!description.contains(kFractionKey) || !description.contains(kHeldOutKey)) return std::nullopt;
  const double fraction = parse_real(description.at(kFractionKey)).value_or(0);
  return fraction > 0 && fraction < 1 ? std::optional(HeldOutFraction{fraction, description.at(kHeldOutKey)})
                                      : std::nullopt;
}

std::vector<std::string> differences_from(const Metadata& description, const Model& model) {
  std::vector<std::string> warnings;
  for (const Mismatch& mismatch : mismatches(description, model)) warnings.push_back(mismatch.warning());
  return warnings;
}

std::vector<std::string> differences_from_export(const Model& model) {
  if (!model.imported || model.imported->data.empty()) return {};
  YamlNode file = model.file;
  override_yaml(file, "data", "null", model.name);
  return differences_from(describe_run(read_model(std::move(file), model.imported), {}, ""), model);
}

Model adopt_description(const Metadata& description, Model model, const std::vector<std::string>& overrides,
                        std::vector<std::string>& warnings) {
  const std::vector<Mismatch> all = mismatches(description, model);
  if (all.empty() && !model.loss.balanced) return model;
  if (model.loss.balanced && description.contains(kClassWeightsKey)) {
    override_yaml(model.file, "train.loss.class_weights", description.at(kClassWeightsKey), "the weights' metadata");
  } else if (model.loss.balanced) {
    warnings.emplace_back("the weights were not trained with balanced class weights, so the loss is not weighted");
  }
  for (const Mismatch& mismatch : all) {
    if (std::ranges::any_of(overrides, [&](const std::string& text) { return is_about(text, mismatch.path); })) {
      warnings.push_back(mismatch.warning());
      continue;
    }
    warnings.push_back(
        fmt::format("the weights were trained with {} {}, which is used in place of the model's {}. To keep that, pass "
                    "it with --set.",
                    mismatch.path, mismatch.stored, mismatch.own));
    override_yaml(model.file, mismatch.path, mismatch.stored, "the weights' metadata");
    // It chose by a score that the other loss may lack.
    if (mismatch.path == "train.loss") override_yaml(model.file, "train.keep_best", "null", "the weights' metadata");
  }
  return read_model(std::move(model.file), model.imported);
}

}  // namespace soybean
