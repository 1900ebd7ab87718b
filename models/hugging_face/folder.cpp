#include "models/hugging_face/folder.h"

#include <algorithm>

#include "engine/core/file.h"
#include "engine/core/text.h"
#include "models/hugging_face/json_files.h"
#include "models/hugging_face/transformers.h"
#include "models/weights_file.h"

namespace soybean {

namespace {

/// A language model's rows, unless it is told otherwise or has fewer positions.
constexpr int64_t kUsualContext = 1024;
constexpr const char* kTieKey = "tie_word_embeddings";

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

/// A folder that has weights in a form that we cannot read must not start from random ones.
bool has_readable_weights(const std::filesystem::path& folder) {
  if (WeightsFile::find_in(folder)) return true;
  std::set<std::string> others;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.substr(0, name.find_first_of(".-")).ends_with("model") &&
        has_extension(name, ".safetensors .bin .h5 .msgpack .pt .pth .gguf"))
      others.insert(name);
  }
  // A run that has not finished has some of its own.
  if (others.empty() || exists(folder / "plan.json")) return false;
  throw InputError(
      "{} has {}, but no model.safetensors or index of shards. Load it in transformers, and call save_pretrained.",
      folder.string(), join_some({others.begin(), others.end()}));
}

/// Whether a folder's weights have a language model's head that differs from its table of tokens.
bool has_own_head(const std::filesystem::path& folder) {
  try {
    const WeightsFile file(folder);
    const auto head = file.entries().find("lm_head.weight");
    const auto is_other_table = [&](const auto& entry) {
      return (entry.first.ends_with("embed_tokens.weight") || entry.first.ends_with("wte.weight")) &&
             !file.are_equal(entry.second, head->second);
    };
    return head != file.entries().end() && std::ranges::any_of(file.entries(), is_other_table);
  } catch (const InputError&) {
    // A command that needs the weights reports what is wrong with them.
    return false;
  }
}

/// The rotary settings have had several spellings, and one that is typed must win over all of those in the file.
ConfigJson merged_rope_settings(ConfigJson json, const YamlNode& typed) {
  ConfigJson rope = json.value("rope_scaling", ConfigJson());
  if (!rope.is_object()) rope = json.value("rope_parameters", ConfigJson());
  if (!rope.is_object()) rope = ConfigJson::object();
  if (rope.contains("rope_theta")) json["rope_theta"] = rope["rope_theta"];
  for (const YamlNode& entry : typed.items) {
    if (entry.key == "rope_theta") json["rope_theta"] = as_config_json(entry);
    if (entry.key != "rope_scaling" && entry.key != "rope_parameters") continue;
    const ConfigJson given = as_config_json(entry);
    if (!given.is_object() && !given.is_null()) throw InputError("{}: '{}' must be a map", entry.origin, entry.key);
    if (given.is_null() || given.contains("type") || given.contains("rope_type")) rope = ConfigJson::object();
    if (given.contains("rope_theta")) json["rope_theta"] = given["rope_theta"];
    if (given.is_object()) rope.update(given);
  }
  rope.erase("rope_theta");
  json.erase("rope_parameters");
  json["rope_scaling"] = rope.empty() ? ConfigJson() : rope;
  return json;
}

/// Sets what depends on the type of model.
Architecture read_architecture(const Fields& top, TransformerConfig& config, Shape& input) {
  const std::vector<std::string> types = {"gpt2", "llama", "vit"};
  if (const YamlNode* given = config.take("model_type");
      given != nullptr && !given->text.empty() && std::ranges::count(types, lower_case(given->text)) == 0) {
    throw InputError(
        "{}: 'model_type' is '{}', and the command reads only gpt2, llama and vit. Train any other from Python, with "
        "soybean.parallelize; docs/guide.md says how.",
        given->origin, given->text);
  }
  const std::string type = config.choice("model_type", types);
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
  const auto is_of_rope = [](const YamlNode& entry) {
    return entry.key == "rope_theta" || entry.key == "rope_scaling" || entry.key == "rope_parameters";
  };
  const bool merges_rope = typed != nullptr && json.value("model_type", ConfigJson()) == "llama" &&
                           std::ranges::any_of(typed->items, is_of_rope);
  if (merges_rope) json = merged_rope_settings(json, *typed);
  // Merging an adapter leaves a folder so, and transformers then keeps both matrices.
  const bool unties = !folder.empty() &&
                      json.value(kTieKey, ConfigJson(json.value("model_type", ConfigJson()) == "gpt2")) == true &&
                      (typed == nullptr || typed->find(kTieKey) == nullptr) && has_own_head(folder);
  if (unties) json[kTieKey] = false;
  YamlNode keys = as_yaml(json, folder.empty() ? typed->origin : (folder / kHuggingFaceConfig).string());
  for (const YamlNode& entry : typed != nullptr ? typed->items : std::vector<YamlNode>()) {
    if (merges_rope && is_of_rope(entry)) continue;
    YamlNode* own = keys.find(entry.key);
    (own != nullptr ? *own : keys.items.emplace_back()) = entry;
    json[entry.key] = as_config_json(entry);
  }
  TransformerConfig config(keys);
  Architecture& architecture = model.architecture.emplace(read_architecture(top, config, model.input));
  architecture.words = config.words();
  if (unties)
    architecture.warnings.emplace_back(
        "the config has tie_word_embeddings, but the weights have a head of their own, so the two are not tied");
  if (const std::vector<std::string> unknown = config.check_rest(typed); !unknown.empty())
    architecture.warnings.push_back(fmt::format(
        "the config has keys that mean nothing to this type of model, and are left unread: {}", join_some(unknown)));
  if (!top.choice("names", {"torchvision"}, "").empty()) return;
  const bool has_weights = !folder.empty() && has_readable_weights(folder);
  architecture.hugging_face = {config_text(json), folder, has_weights};
}

}  // namespace soybean
