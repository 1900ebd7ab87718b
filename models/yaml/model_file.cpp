#include "models/yaml/model_file.h"

#include <set>

#include <fmt/ranges.h>

#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"
#include "models/classifier.h"
#include "models/hugging_face/folder.h"
#include "models/onnx/import.h"
#include "models/yaml/data_keys.h"
#include "models/yaml/layer_keys.h"
#include "models/yaml/layer_types.h"
#include "models/yaml/training_keys.h"

namespace soybean {
namespace {

constexpr Bounds kCount = {1, 1 << 30};

void read_layers(const Fields& top, Model& model) {
  const YamlNode& list = top.require("layers");
  if (list.kind != YamlNode::Kind::List || list.items.empty() || list.items.size() > kMaxLayers) {
    throw top.refuse("layers", fmt::format("a list of 1 to {} layers", format_count(kMaxLayers)));
  }
  const std::string init = top.choice("init", init_names(), "default");
  std::set<std::string> names;
  for (const YamlNode& node : list.items) {
    model.layers.push_back(read_layer(node, model.layers, init));
    if (!names.insert(model.layers.back().name).second) {
      throw InputError("{}: an earlier layer is also named '{}'; rename one", node.origin, model.layers.back().name);
    }
  }
  std::set<int> read;
  for (const Layer& layer : model.layers) read.insert(layer.inputs.begin(), layer.inputs.end());
  for (int i = 0; i + 1 < std::ssize(model.layers); ++i) {
    const Layer& layer = model.layers[i];
    if (!read.contains(i))
      throw InputError("{}: no layer reads {} '{}'; remove it, or name it in a later layer's 'from'", layer.origin,
                       layer.type, layer.name);
  }
}

/// The head, whose size is the number of classes, is the last layer that has a size of its own.
std::optional<int> find_head(const Model& model) {
  for (auto i = static_cast<int>(model.layers.size()) - 1; i >= 0; --i) {
    if (model.layers[i].type == "conv" || model.layers[i].type == "linear") return i;
  }
  return std::nullopt;
}

int require_head(const Model& model) {
  if (const std::optional<int> head = find_head(model)) return *head;
  throw InputError("--classes: the model has no layer with an 'out' to change");
}

void read_onnx_model(const Fields& top, Model& model) {
  if (const YamlNode* layers = top.find("layers")) {
    throw InputError(
        "{}: the model has both 'onnx' and 'layers'; remove one. Of an ONNX file's layers, only --classes can change "
        "any.",
        layers->origin);
  }
  top.allow({"version", "name", "onnx", "input", "classes", "train", "data"});
  const std::string path = top.text("onnx");
  const Shape input = top.integers("input", kCount);
  if (!model.imported || (!input.empty() && input != model.imported->input))
    model.imported = std::make_shared<ImportedModel>(import_onnx(read_onnx(path), path, input));
  model.input = model.imported->input;
  model.architecture = model.imported->architecture(
      top.find("classes") != nullptr ? std::optional(top.integer("classes", kCount)) : std::nullopt);
}

/// An architecture whose scores are not a vector has a label for each of their positions.
void settle_positions(Model& model) {
  Loss& loss = model.loss;
  if (model.architecture && loss.kind == Loss::Kind::CrossEntropy) loss.per_position = output_shape(model).size() > 1;
  const char* noun = model.is_language() ? "a language model" : "a label for each position";
  if (!loss.per_position && !model.is_language()) return;
  if (!loss.per_position || loss.label_smoothing > 0 || loss.balanced || !loss.class_weights.empty())
    throw InputError("with {}, train.loss must be cross_entropy, without smoothing or class weights", noun);
  if (output_shape(model).size() == 1)
    throw InputError("train.loss.per_position needs scores for each pixel, but the model gives a vector");
  if (model.is_language() && model.keep_best == "val_accuracy")
    throw InputError("with {}, train.keep_best must be val_loss", noun);
  const Preprocessing& data = model.preprocessing;
  if (data.random_resized_crop || data.flip || data.rotation > 0 || data.mixing.is_on() || data.resize > 0)
    throw InputError(
        "with {}, images cannot be cropped, flipped, rotated or mixed, since their labels would not follow", noun);
}

/// The model file that would name only this ONNX file, if it lay beside it.
YamlNode settings_naming(const std::filesystem::path& onnx) {
  YamlNode file{YamlNode::Kind::Map, onnx, "", "", {}};
  file.items.push_back({YamlNode::Kind::Scalar, onnx, "name", printable(onnx.stem().string()), {}});
  file.items.push_back({YamlNode::Kind::Scalar, onnx, "onnx", onnx.filename(), {}});
  return file;
}

}  // namespace

YamlNode open_model_file(const std::string& name_or_path) {
  const std::filesystem::path path = name_or_path;
  if (std::error_code ignored; path.filename() == kHuggingFaceConfig && exists(path, ignored))
    return settings_of_folder(path.has_parent_path() ? path.parent_path() : ".");
  if (std::error_code ignored; std::ranges::count(name_or_path, '/') == 1 && path.is_relative() &&
                               !has_extension(path, ".yaml .yml .onnx .json") && !exists(path.parent_path(), ignored))
    throw InputError(
        "there is no file or folder {0}. If it is a model on the Hugging Face Hub, fetch it first: hf "
        "download {0} --local-dir DIR",
        name_or_path);
  const bool is_onnx = !built_in_models().contains(name_or_path) && looks_like_onnx(path);
  if (const std::optional<FileKind> kind =
          is_onnx || built_in_models().contains(name_or_path) ? std::nullopt : kind_of_file(path)) {
    throw InputError("{} is {}, and MODEL is a built-in name, a YAML or ONNX file, or a run's folder. {}", name_or_path,
                     kind->noun,
                     kind->holds_weights ? "Give the model's name, and weights with --weights." : kind->advice);
  }
  YamlNode file = is_onnx ? settings_naming(path) : open_yaml(name_or_path, built_in_models(), "model");
  // In full, so that a run's copy of the settings still finds it.
  for (const char* key : {"onnx", "hugging_face"}) {
    if (YamlNode* source = file.find(key); source != nullptr && !source->text.empty())
      source->text = absolute(path.parent_path() / source->text);
  }
  return file;
}

void override_setting(YamlNode& file, const std::string& path, const std::string& value, const std::string& origin) {
  YamlNode* train = file.find("train");
  for (const char* key : {"optimizer", "schedule", "loss"}) {
    YamlNode* node = train != nullptr && path.starts_with(fmt::format("train.{}.", key)) ? train->find(key) : nullptr;
    if (node == nullptr) continue;
    *node = typed_map(node);
    node->key = key;
  }
  override_yaml(file, path, value, origin);
}

void apply_recipe(YamlNode& file, const std::string& name_or_path) {
  const YamlNode recipe = open_yaml(name_or_path, built_in_recipes(), "recipe");
  const Fields top(&recipe, "the recipe");
  top.require_version(kModelFormatVersion);
  top.allow({"version", "name", "train", "data"});
  for (const std::string section : {"train", "data"}) {
    const YamlNode* keys = top.find(section);
    if (keys == nullptr) continue;
    if (keys->kind != YamlNode::Kind::Map) throw top.refuse(section, "a map of keys and values");
    for (const YamlNode& entry : keys->items)
      override_yaml(file, section + "." + entry.key, format_yaml(entry), entry.origin);
  }
}

Model read_model(YamlNode file, std::shared_ptr<const ImportedModel> imported) {
  const Fields top(&file, "the model");
  top.require_version(kModelFormatVersion);
  Model model;
  model.imported = std::move(imported);
  if (top.find("onnx") != nullptr) {
    read_onnx_model(top, model);
  } else if (top.find("hugging_face") != nullptr || top.find("config") != nullptr) {
    read_transformer(top, model);
  } else {
    top.allow({"version", "name", "input", "init", "layers", "train", "data", "onnx", "hugging_face", "config"});
    model.input = top.integers("input", kCount);
    if (model.input.size() != 1 && model.input.size() != 3)
      throw top.refuse("input", "[channels, height, width] or [features]");
    read_layers(top, model);
  }
  for (size_t i = find_head(model).value_or(0); i < model.layers.size(); ++i) model.layers[i].follows_classes = true;
  model.name = read_name(top, "model");
  if (model.imported && !model.imported->data.empty() && file.find("data") == nullptr) {
    file.items.push_back(parse_yaml(model.imported->data, top.text("onnx") + "'s metadata"));
    file.items.back().key = "data";
  }
  if (model.imported && !model.imported->loss.empty() && Fields(top.find("train"), "train").find("loss") == nullptr)
    override_yaml(file, "train.loss", model.imported->loss, top.text("onnx") + "'s metadata");
  read_training(top.find("train"), model);
  model.preprocessing = read_preprocessing(top.find("data"), model.input);
  settle_positions(model);
  if (file.find("version") == nullptr) {
    file.items.insert(file.items.begin(),
                      {YamlNode::Kind::Scalar, file.origin, "version", std::to_string(kModelFormatVersion), {}});
  }
  model.file = std::move(file);
  return model;
}

Model with_classes(const Model& model, int64_t classes) {
  YamlNode file = model.file;
  if (model.architecture) {
    override_yaml(file, "classes", std::to_string(classes), "--classes");
  } else {
    override_yaml(file.find("layers")->items[require_head(model)], "out", std::to_string(classes), "--classes");
  }
  return read_model(std::move(file), model.imported);
}

}  // namespace soybean
