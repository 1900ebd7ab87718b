#include "models/yaml/data_keys.h"

#include "engine/core/fields.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// The steps of `augment` as one map. In a list, a step is a word, which stands for {word: true}, or a map.
YamlNode augment_steps(const Fields& data) {
  YamlNode steps{YamlNode::Kind::Map, "", "", "", {}};
  for (const YamlNode* item : data.list("augment")) {
    if (item->kind == YamlNode::Kind::Map) {
      steps.items.insert(steps.items.end(), item->items.begin(), item->items.end());
    } else if (item->kind == YamlNode::Kind::Scalar) {
      steps.items.push_back({item->kind, item->origin, lower_case(item->text), "true", {}});
    } else {
      throw data.refuse("augment", "a list of steps, as in [flip, {mixup: 0.2}]");
    }
  }
  const std::map<std::string, std::string> spellings = {
      {"colour_jitter", "color_jitter"}, {"random_rotation", "rotation"}, {"random_erasing", "erasing"}};
  for (YamlNode& step : steps.items) {
    if (spellings.contains(step.key)) step.key = spellings.at(step.key);
  }
  return steps;
}

/// A number, or a switch for the `usual` one.
double read_strength(const Fields& steps, const char* key, double most, double usual) {
  const YamlNode* value = steps.find(key);
  if (value == nullptr) return 0;
  const bool is_word = !value->text.empty() && std::isalpha(static_cast<unsigned char>(value->text.front())) != 0;
  return !is_word ? steps.real(key, {0, most}) : steps.boolean(key, false) ? usual : 0;
}

ColourJitter read_jitter(const Fields& steps) {
  const YamlNode* value = steps.find("color_jitter");
  if (value == nullptr || value->kind != YamlNode::Kind::Map) {
    const double all = read_strength(steps, "color_jitter", 1, 0.4);
    return {all, all, all, 0};
  }
  const Fields fields(value, "color_jitter");
  fields.allow({"brightness", "contrast", "saturation", "hue"});
  return {fields.real("brightness", {0, 1}, 0), fields.real("contrast", {0, 1}, 0),
          fields.real("saturation", {0, 1}, 0), fields.real("hue", {0, 0.5}, 0)};
}

void read_augmentation(const Fields& data, bool image, Preprocessing& settings) {
  const YamlNode map = augment_steps(data);
  const Fields steps(&map, image ? "augment" : "augment, for vectors,");
  steps.allow(image ? std::vector<std::string>{"random_resized_crop", "flip", "color_jitter", "rotation", "erasing",
                                               "mixup", "cutmix"}
                    : std::vector<std::string>{"mixup"});
  settings.random_resized_crop = steps.boolean("random_resized_crop", false);
  settings.flip = steps.boolean("flip", false);
  settings.jitter = read_jitter(steps);
  settings.rotation = read_strength(steps, "rotation", 180, 15);
  settings.erasing = read_strength(steps, "erasing", 1, 0.5);
  settings.mixing = {read_strength(steps, "mixup", 100, 0.2), read_strength(steps, "cutmix", 100, 1)};
}

}  // namespace

Preprocessing read_preprocessing(const YamlNode* node, const Shape& input) {
  const Fields fields(node, "data");
  const bool image = input.size() == 3;
  fields.allow(image ? std::vector<std::string>{"mean", "std", "resize", "augment"}
                     : std::vector<std::string>{"mean", "std", "augment"});
  const auto per_channel = [&](std::string_view key, Bounds bounds, std::vector<double>& values) {
    if (fields.find(key) == nullptr) return;
    values = fields.reals(key, bounds);
    if (values.size() == 1 || (image && std::ssize(values) == input[0])) return;
    throw fields.refuse(key, fmt::format("one number, or one per channel of the input {}", to_string(input)));
  };
  Preprocessing preprocessing;
  per_channel("mean", {}, preprocessing.mean);
  per_channel("std", {1e-30}, preprocessing.deviation);
  if (image)
    preprocessing.resize = fields.integer("resize", {static_cast<double>(std::max(input[1], input[2])), 1 << 20}, 0);
  read_augmentation(fields, image, preprocessing);
  return preprocessing;
}

}  // namespace soybean
