#include "models/yaml/model_file.h"

#include <set>

#include <fmt/ranges.h>

#include "engine/core/text.h"
#include "models/onnx/import.h"
#include "models/yaml/layer_keys.h"
#include "models/yaml/layer_types.h"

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
                       layer.op.type, layer.name);
  }
}

/// The head, whose size is the number of classes, is the last layer that has a size of its own.
std::optional<int> find_head(const Model& model) {
  for (auto i = static_cast<int>(model.layers.size()) - 1; i >= 0; --i) {
    if (model.layers[i].op.with_outputs) return i;
  }
  return std::nullopt;
}

int require_head(const Model& model) {
  if (const std::optional<int> head = find_head(model)) return *head;
  throw InputError("--classes: the model has no layer with an 'out' to change");
}

void read_onnx_layers(const Fields& top, Model& model) {
  for (const char* key : {"layers", "input"}) {
    if (top.find(key) != nullptr)
      throw InputError(
          "{}: the model has both 'onnx' and '{}'; remove one. Of an ONNX file's layers, only --classes can change "
          "any.",
          top.find(key)->origin, key);
  }
  top.allow({"version", "name", "onnx", "classes", "train", "data"});
  const std::string path = top.text("onnx");
  if (!model.imported) model.imported = std::make_shared<ImportedModel>(import_onnx(read_onnx(path), path));
  model.input = model.imported->input;
  model.layers = model.imported->layers;
  if (top.find("classes") == nullptr) return;
  Layer& head = model.layers[require_head(model)];
  const int64_t classes = top.integer("classes", kCount);
  try {
    head.op = head.op.with_outputs(classes);
  } catch (const InputError& error) {
    throw InputError("{} cannot have {}", head.describe(), error.what());
  }
}

void read_optimizer(const YamlNode* node, Model& model) {
  const std::string type = Fields(node, "the optimizer").choice("type", {"sgd", "adamw"}, "sgd");
  const Fields fields(node, "optimizer " + type);
  if (type == "sgd") {
    fields.allow({"type", "lr", "momentum", "dampening", "weight_decay", "nesterov"});
    const Sgd sgd{fields.real("momentum", {0}, 0), fields.real("dampening", {0, 1}, 0),
                  fields.real("weight_decay", {0}, 0), fields.boolean("nesterov", false)};
    if (sgd.nesterov && (sgd.momentum == 0 || sgd.dampening != 0)) {
      throw fields.refuse("nesterov", "false unless there is momentum and no dampening");
    }
    model.recipe.optimizer = sgd;
  } else {
    if (const YamlNode* momentum = fields.find("momentum")) {
      throw InputError(
          "{}: optimizer adamw has no key 'momentum'; remove it, or replace the whole optimizer with "
          "--set 'train.optimizer={{type: adamw}}'",
          momentum->origin);
    }
    fields.allow({"type", "lr", "betas", "eps", "weight_decay"});
    AdamW adamw;
    if (fields.find("betas") != nullptr) {
      const std::vector<double> betas = fields.reals("betas", {0, 1});
      if (betas.size() != 2 || betas[0] == 1 || betas[1] == 1) throw fields.refuse("betas", "two numbers below 1");
      adamw.beta1 = betas[0];
      adamw.beta2 = betas[1];
    }
    adamw.eps = fields.real("eps", {0}, adamw.eps);
    adamw.weight_decay = fields.real("weight_decay", {0}, adamw.weight_decay);
    model.recipe.optimizer = adamw;
  }
  model.lr = fields.real("lr", {0}, model.lr);
}

LrSchedule read_schedule(const YamlNode* node) {
  // A bare word stands for {type: word}.
  if (node != nullptr && node->kind == YamlNode::Kind::Scalar) {
    const YamlNode map{YamlNode::Kind::Map, node->origin, "", "", {{node->kind, node->origin, "type", node->text, {}}}};
    return read_schedule(&map);
  }
  const std::string type = Fields(node, "the schedule").choice("type", {"constant", "step", "cosine"}, "constant");
  const Fields fields(node, "schedule " + type);
  // The keys of `step` are allowed with any type, so that --set train.schedule.type=... works on every model.
  fields.allow({"type", "warmup_steps", "every_epochs", "gamma"});
  LrSchedule schedule;
  schedule.warmup_steps = fields.integer("warmup_steps", {0}, 0);
  schedule.gamma = fields.real("gamma", {0}, schedule.gamma);
  schedule.every_epochs =
      fields.integer("every_epochs", kCount, type == "step" ? std::nullopt : std::optional<int64_t>(1));
  if (type != "constant") schedule.kind = type == "step" ? LrSchedule::Kind::Step : LrSchedule::Kind::Cosine;
  return schedule;
}

void read_training(const YamlNode* node, Model& model) {
  const Fields fields(node, "train");
  fields.allow({"batch", "microbatches", "clip_norm", "epochs", "optimizer", "schedule", "freeze"});
  model.recipe.batch = fields.integer("batch", kCount, model.recipe.batch);
  model.recipe.microbatches = fields.integer("microbatches", kCount, 1);
  model.recipe.clip_norm = fields.real("clip_norm", {0}, 0);
  model.epochs = fields.integer("epochs", kCount, model.epochs);
  read_optimizer(fields.find("optimizer"), model);
  model.schedule = read_schedule(fields.find("schedule"));
  model.recipe.frozen = fields.texts("freeze");
}

Preprocessing read_preprocessing(const YamlNode* node, const Shape& input) {
  const Fields fields(node, "data");
  const bool image = input.size() == 3;
  fields.allow(image ? std::vector<std::string>{"mean", "std", "resize", "augment"}
                     : std::vector<std::string>{"mean", "std"});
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
  for (const std::string& step : fields.choices("augment", {"random_resized_crop", "flip"})) {
    (step == "flip" ? preprocessing.flip : preprocessing.random_resized_crop) = true;
  }
  return preprocessing;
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
  const bool is_onnx = !built_in_models().contains(name_or_path) && looks_like_onnx(path);
  YamlNode file = is_onnx ? settings_naming(path) : open_yaml(name_or_path, built_in_models(), "model");
  // In full, so that a run's copy of the settings still finds it.
  if (YamlNode* onnx = file.find("onnx"); onnx != nullptr && !onnx->text.empty())
    onnx->text = absolute(path.parent_path() / onnx->text);
  return file;
}

Model read_model(YamlNode file, std::shared_ptr<const ImportedModel> imported) {
  const Fields top(&file, "the model");
  top.require_version(kModelFormatVersion);
  Model model;
  model.imported = std::move(imported);
  if (top.find("onnx") != nullptr) {
    read_onnx_layers(top, model);
  } else {
    top.allow({"version", "name", "input", "init", "layers", "train", "data", "onnx"});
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
  read_training(top.find("train"), model);
  model.preprocessing = read_preprocessing(top.find("data"), model.input);
  if (file.find("version") == nullptr) {
    file.items.insert(file.items.begin(),
                      {YamlNode::Kind::Scalar, file.origin, "version", std::to_string(kModelFormatVersion), {}});
  }
  model.file = std::move(file);
  return model;
}

Model with_classes(const Model& model, int64_t classes) {
  YamlNode file = model.file;
  if (model.imported) {
    override_yaml(file, "classes", std::to_string(classes), "--classes");
  } else {
    override_yaml(file.find("layers")->items[require_head(model)], "out", std::to_string(classes), "--classes");
  }
  return read_model(std::move(file), model.imported);
}

}  // namespace soybean
