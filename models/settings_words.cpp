#include "models/settings_words.h"

#include <fmt/ranges.h>

#include "engine/core/text.h"

namespace soybean {
namespace {

std::string number_list(const std::vector<double>& numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }

/// One number serves every channel, so it equals a list of it.
std::string channel_list(const std::vector<double>& numbers) {
  return number_list(std::ranges::count(numbers, numbers.front()) == std::ssize(numbers) ? std::vector{numbers.front()}
                                                                                         : numbers);
}

SettingWords optimizer_in_words(const Sgd& sgd) {
  return {{"type", "sgd"},
          {"momentum", fmt::to_string(sgd.momentum)},
          {"dampening", fmt::to_string(sgd.dampening)},
          {"weight_decay", fmt::to_string(sgd.weight_decay)},
          {"nesterov", fmt::to_string(sgd.nesterov)}};
}

template <typename AdamKind>
SettingWords optimizer_in_words(const AdamKind& adam) {
  return {{"type", std::is_same_v<AdamKind, Adam> ? "adam" : "adamw"},
          {"betas", number_list({adam.beta1, adam.beta2})},
          {"eps", fmt::to_string(adam.eps)},
          {"weight_decay", fmt::to_string(adam.weight_decay)}};
}

std::string augmentation_in_words(const Preprocessing& data) {
  std::vector<std::string> steps;
  if (data.random_resized_crop) steps.emplace_back("random_resized_crop");
  if (data.flip) steps.emplace_back("flip");
  if (const ColourJitter& jitter = data.jitter; jitter.is_on())
    steps.push_back(fmt::format("color_jitter: {{brightness: {}, contrast: {}, saturation: {}, hue: {}}}",
                                jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue));
  for (const auto& [name, value] : {std::pair("rotation", data.rotation),
                                    {"erasing", data.erasing},
                                    {"mixup", data.mixing.mixup},
                                    {"cutmix", data.mixing.cutmix}}) {
    if (value > 0) steps.push_back(fmt::format("{}: {}", name, value));
  }
  return fmt::format("[{}]", fmt::join(steps, ", "));
}

}  // namespace

SettingWords recipe_in_words(const Recipe& recipe) {
  std::vector<std::string> groups;
  for (const OptimizerGroup& group : recipe.groups) {
    groups.push_back(fmt::format("{{match: [{}], lr_scale: {}{}}}", fmt::join(group.match, ", "), group.lr_scale,
                                 group.weight_decay ? fmt::format(", weight_decay: {}", *group.weight_decay) : ""));
  }
  SettingWords words = {{"train.batch", std::to_string(recipe.batch)},
                        {"train.microbatches", std::to_string(recipe.microbatches)},
                        {"train.clip_norm", fmt::to_string(recipe.clip_norm)},
                        {"train.ema", fmt::to_string(recipe.ema)},
                        {"train.freeze", fmt::format("[{}]", fmt::join(recipe.frozen, ", "))},
                        {"train.optimizer.groups", fmt::format("[{}]", fmt::join(groups, ", "))}};
  for (const auto& [key, value] :
       std::visit([](const auto& optimizer) { return optimizer_in_words(optimizer); }, recipe.optimizer))
    words["train.optimizer." + key] = value;
  return words;
}

SettingWords training_in_words(const Model& model) {
  const LrSchedule& schedule = model.schedule;

  SettingWords words = recipe_in_words(model.recipe);
  words.insert({{"train.epochs", std::to_string(model.epochs)},
                {"train.optimizer.lr", fmt::to_string(model.lr)},
                {"train.schedule.type", LrSchedule::kNames[static_cast<size_t>(schedule.kind)]},
                {"train.schedule.warmup_steps", std::to_string(schedule.warmup_steps)},
                {"train.schedule.every_epochs", std::to_string(schedule.every_epochs)},
                {"train.schedule.gamma", fmt::to_string(schedule.gamma)},
                {"train.loss.type", model.loss.name()},
                {"train.loss.label_smoothing", fmt::to_string(model.loss.label_smoothing)},
                {"train.loss.class_weights", model.loss.balanced ? "balanced" : number_list(model.loss.class_weights)},
                {"train.keep_best", model.keep_best.empty() ? "null" : model.keep_best},
                {"train.patience", std::to_string(model.patience)},
                {"data.augment", augmentation_in_words(model.preprocessing)}});
  return words;
}

SettingWords use_in_words(const Model& model) {
  if (!model.takes_samples()) return {{"train.loss", model.loss.name()}};
  const Preprocessing& data = model.preprocessing;
  return {{"input", to_string(model.input)},
          {"data.mean", channel_list(data.mean)},
          {"data.std", channel_list(data.deviation)},
          {"data.resize", data.resize > 0 ? std::to_string(data.resize) : "null"},
          {"train.loss", model.loss.name()}};
}

}  // namespace soybean
