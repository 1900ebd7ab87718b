#include "models/hugging_face/folder.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"
#include "models/classifier.h"
#include "models/hugging_face/transformers.h"
#include "models/weights_file.h"

namespace soybean {

namespace {

using ConfigJson = nlohmann::ordered_json;

constexpr const char* kProcessorConfig = "preprocessor_config.json";
constexpr std::array kCompanionFiles = {"tokenizer.json",
                                        "tokenizer_config.json",
                                        "tokenizer.model",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "vocab.json",
                                        "vocab.txt",
                                        "merges.txt",
                                        "chat_template.jinja",
                                        "chat_template.json",
                                        "generation_config.json",
                                        kProcessorConfig};
/// A language model's rows, unless it is told otherwise or has fewer positions.
constexpr int64_t kUsualContext = 1024;

ConfigJson read_json_map(const std::filesystem::path& path) {
  refuse_known_kind(path, "JSON");
  const auto limit_depth = [&](int depth, auto /*event*/, auto& /*value*/) {
    if (depth > 16) throw InputError("{} is nested too deeply to be a config", path.string());
    return true;
  };
  try {
    ConfigJson content = ConfigJson::parse(read_text_file(path, kMaxYamlFileBytes), limit_depth);
    if (content.is_object()) return content;
  } catch (const ConfigJson::exception& error) {
    throw InputError("{} is not JSON: {}", path.string(), error.what());
  }
  throw InputError("{} must be a JSON object of keys and values", path.string());
}

YamlNode as_yaml(const ConfigJson& value, const std::string& origin) {
  using enum YamlNode::Kind;
  YamlNode node{value.is_object()  ? Map
                : value.is_array() ? List
                : value.is_null()  ? Null
                                   : Scalar,
                origin,
                "",
                "",
                {}};
  if (node.kind == Scalar) node.text = value.is_string() ? value.get<std::string>() : value.dump();
  if (!value.is_structured()) return node;
  for (const auto& [key, item] : value.items())
    node.items.emplace_back(as_yaml(item, origin)).key = value.is_object() ? key : "";
  return node;
}

ConfigJson as_config_json(const YamlNode& node) {
  if (node.kind == YamlNode::Kind::Null) return nullptr;
  if (node.kind == YamlNode::Kind::Scalar) {
    if (const std::string word = lower_case(node.text); word == "true" || word == "false") return word == "true";
    if (const std::optional<int64_t> whole = parse_integer(node.text)) return *whole;
    const std::optional<double> real = parse_real(node.text);
    return real ? ConfigJson(*real) : ConfigJson(node.text);
  }
  ConfigJson all = node.kind == YamlNode::Kind::Map ? ConfigJson::object() : ConfigJson::array();
  for (const YamlNode& item : node.items) (all.is_object() ? all[item.key] : all.emplace_back()) = as_config_json(item);
  return all;
}

std::string config_text(const ConfigJson& config) {
  return config.dump(2, ' ', false, ConfigJson::error_handler_t::replace) + "\n";
}

/// As a ViTImageProcessor has it.
std::string preprocessing_in(const std::filesystem::path& file) {
  std::error_code ignored;
  const YamlNode processor = as_yaml(exists(file, ignored) ? read_json_map(file) : ConfigJson::object(), file);
  const Fields fields(&processor, "the image processor");
  const double level =
      255 * (fields.boolean("do_rescale", true) ? fields.real("rescale_factor", {1e-30}, 1.0 / 255) : 1);
  const auto numbers = [&](const char* key, double without) {
    std::vector<double> values = fields.find(key) != nullptr ? fields.reals(key, {}) : std::vector{0.5};
    if (!fields.boolean("do_normalize", true)) values = {without};
    for (double& value : values) value /= level;
    return fmt::format("[{:.7g}]", fmt::join(values, ", "));
  };
  return fmt::format("{{mean: {}, std: {}}}", numbers("image_mean", 0), numbers("image_std", 1));
}

/// Sets what depends on the type of model.
Architecture read_architecture(const Fields& top, TransformerConfig& config, Shape& input) {
  const std::string type = config.choice("model_type", {"gpt2", "llama", "vit"});
  if (type == "vit") {
    top.allow({"version", "name", "hugging_face", "config", "names", "classes", "train", "data"});
    const auto classes =
        top.find("classes") != nullptr ? std::optional(top.integer("classes", {1, 1 << 24})) : std::nullopt;
    return vit_architecture(config, classes, top.find("names") != nullptr, input);
  }
  if (const YamlNode* classes = top.find("classes"))
    throw InputError("{}: a language model has a vocabulary, and no classes", classes->origin);
  top.allow({"version", "name", "hugging_face", "config", "context", "train"});
  Architecture architecture = type == "gpt2" ? gpt2_architecture(config) : llama_architecture(config);
  const int64_t positions = architecture.language->positions;
  input = {top.integer("context", {2}, std::min(positions, kUsualContext))};
  if (input[0] > positions) throw top.refuse("context", fmt::format("at most the model's {} positions", positions));
  return architecture;
}

}  // namespace

YamlNode settings_of_folder(const std::filesystem::path& folder) {
  const std::string origin = folder / kHuggingFaceConfig;
  YamlNode file = parse_yaml(
      "train: {batch: 8, epochs: 3, clip_norm: 1, optimizer: {type: adamw, lr: 5e-5, weight_decay: 0}, schedule: "
      "{type: linear}}",
      "the default recipe");
  const std::filesystem::path whole = weakly_canonical(absolute(folder));
  file.origin = origin;
  file.items.insert(file.items.begin(),
                    {{YamlNode::Kind::Scalar,
                      origin,
                      "name",
                      printable((whole.has_filename() ? whole : whole.parent_path()).filename().string()),
                      {}},
                     {YamlNode::Kind::Scalar, origin, "hugging_face", whole, {}}});
  ConfigJson config = read_json_map(origin);
  if (config["model_type"] != "vit") return file;
  override_yaml(file, "data", preprocessing_in(folder / kProcessorConfig), folder / kProcessorConfig);
  if (config["problem_type"] == "regression") override_yaml(file, "train.loss", "mse", origin);
  if (config["problem_type"] == "multi_label_classification") override_yaml(file, "train.loss", "bce", origin);
  return file;
}

void read_transformer(const Fields& top, Model& model) {
  const std::filesystem::path folder = top.text("hugging_face", "");
  ConfigJson json = folder.empty() ? ConfigJson::object() : read_json_map(folder / kHuggingFaceConfig);
  const YamlNode* typed = top.find("config");
  if (typed != nullptr && typed->kind != YamlNode::Kind::Map)
    throw top.refuse("config", "a map of keys and values, as in a config.json");
  YamlNode keys = as_yaml(json, folder.empty() ? typed->origin : (folder / kHuggingFaceConfig).string());
  for (const YamlNode& entry : typed != nullptr ? typed->items : std::vector<YamlNode>()) {
    YamlNode* own = keys.find(entry.key);
    (own != nullptr ? *own : keys.items.emplace_back()) = entry;
    json[entry.key] = as_config_json(entry);
  }
  TransformerConfig config(keys);
  Architecture& architecture = model.architecture.emplace(read_architecture(top, config, model.input));
  architecture.words = config.words();
  if (const std::vector<std::string> unknown = config.check_rest(typed); !unknown.empty())
    architecture.warnings.push_back(fmt::format(
        "the config has keys that mean nothing to this type of model, and are left unread: {}", join_some(unknown)));
  if (!top.choice("names", {"torchvision"}, "").empty()) return;
  const bool has_weights = !folder.empty() && WeightsFile::find_in(folder);
  architecture.hugging_face = {config_text(json), folder, has_weights};
}

void write_hugging_face_files(const Model& model, const std::vector<std::string>& classes,
                              const std::filesystem::path& folder) {
  const Architecture::HuggingFace& source = model.architecture.value().hugging_face.value();
  ConfigJson config = ConfigJson::parse(source.config);
  config["architectures"] = {!model.is_language()             ? "ViTForImageClassification"
                             : config["model_type"] == "gpt2" ? "GPT2LMHeadModel"
                                                              : "LlamaForCausalLM"};
  config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = "float32";
  if (config.contains("dtype")) config["dtype"] = "float32";
  if (!model.is_language()) {
    for (const char* key : {"num_labels", "id2label", "label2id"}) config.erase(key);
    const std::vector<std::string>& names = classes.empty() ? model.architecture->classes : classes;
    // These maps find a key quickly, as an ordered one does not.
    nlohmann::json by_number;
    nlohmann::json by_name;
    for (int64_t i = 0, count = class_count(model); i < count; ++i) {
      const std::string name = i < std::ssize(names) ? names[i] : fmt::format("LABEL_{}", i);
      by_number[std::to_string(i)] = name;
      by_name[name] = i;
    }
    config["id2label"] = by_number;
    config["label2id"] = by_name;
    config["problem_type"] = model.loss.is_regression()           ? "regression"
                             : model.loss.kind == Loss::Kind::Bce ? "multi_label_classification"
                                                                  : "single_label_classification";
  }
  write_text_file(folder / kHuggingFaceConfig, config_text(config));
  for (const char* name : kCompanionFiles) {
    if (std::error_code ignored; !source.folder.empty() && exists(source.folder / name, ignored))
      copy_whole_file(source.folder / name, folder / name);
  }
}

}  // namespace soybean
