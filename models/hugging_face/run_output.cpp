#include "models/hugging_face/run_output.h"

#include <array>

#include <fmt/format.h>

#include "engine/core/file.h"
#include "models/classifier.h"
#include "models/hugging_face/folder.h"
#include "models/hugging_face/json_files.h"

namespace soybean {
namespace {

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
/// Gives any processor that is there the run's own size, mean and deviation.
void write_processor(const Model& model, const std::filesystem::path& file) {
  ConfigJson processor = exists(file) ? read_json_map(file) : ConfigJson{{"image_processor_type", "ViTImageProcessor"}};
  const auto for_each_channel = [&](std::vector<double> values) {
    values.resize(model.input[0], values.front());
    return values;
  };
  processor.update({{"size", {{"height", model.input[1]}, {"width", model.input[2]}}},
                    {"do_rescale", true},
                    {"rescale_factor", 1.0 / 255},
                    {"do_normalize", true},
                    {"image_mean", for_each_channel(model.preprocessing.mean)},
                    {"image_std", for_each_channel(model.preprocessing.deviation)}});
  write_text_file(file, config_text(processor));
}

}  // namespace

void write_hugging_face_files(const Model& model, const std::vector<std::string>& classes,
                              const std::filesystem::path& folder, ElementType type) {
  const Architecture::HuggingFace& source = model.architecture.value().hugging_face.value();
  ConfigJson config = ConfigJson::parse(source.config);
  config["architectures"] = {!model.is_language()             ? "ViTForImageClassification"
                             : config["model_type"] == "gpt2" ? "GPT2LMHeadModel"
                                                              : "LlamaForCausalLM"};
  config[config.contains("torch_dtype") ? "torch_dtype" : "dtype"] = name_of(type);
  if (config.contains("dtype")) config["dtype"] = name_of(type);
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
  if (!model.is_language()) write_processor(model, folder / kProcessorConfig);
}

void remove_hugging_face_files(const Model& model, const std::filesystem::path& folder) {
  std::error_code ignored;
  if (model.hugging_face() == nullptr || equivalent(model.hugging_face()->folder, folder, ignored)) return;
  for (const char* name : kCompanionFiles) remove(folder / name);
}

}  // namespace soybean
