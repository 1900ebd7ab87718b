#include "models/hugging_face/config.h"

#include <algorithm>
#include <map>

#include "engine/core/text.h"
#include "ops/ops.h"

namespace soybean {

namespace {

/// Names, and settings of generation or of heads that we do not build.
constexpr std::array kIdleConfigKeys = {"_*",
                                        "*_token_id",
                                        "*_version",
                                        "*dtype",
                                        "summary_*",
                                        "task_specific_params",
                                        "use_cache",
                                        "output_*",
                                        "return_dict*",
                                        "n_ctx",
                                        "n_special",
                                        "predict_special_tokens",
                                        "id2label",
                                        "label2id",
                                        "num_labels",
                                        "reorder_and_upcast_attn",
                                        "pretraining_tp",
                                        "is_llama_config",
                                        "transformers.js_config",
                                        "encoder_stride",
                                        "pooler_*",
                                        "gradient_checkpointing",
                                        "finetuning_task",
                                        "tokenizer_class",
                                        "*attn_implementation",
                                        "chunk_size_feed_forward",
                                        "max_length",
                                        "min_length",
                                        "do_sample",
                                        "temperature",
                                        "top_k",
                                        "top_p",
                                        "torchscript",
                                        "unsloth_*",
                                        "problem_type"};

/// Those of related models, and of code that comes with a model. They may be there if they are off.
constexpr std::array kLackedConfigKeys = {"add_cross_attention",
                                          "is_encoder_decoder",
                                          "pruned_heads",
                                          "quantization_config",
                                          "compression_config",
                                          "auto_map",
                                          "sliding_window",
                                          "use_sliding_window",
                                          "layer_types",
                                          "attention_chunk_size",
                                          "*softcapping",
                                          "*_multiplier",
                                          "logit_scale",
                                          "logits_scaling",
                                          "clip_qkv",
                                          "*qk_norm",
                                          "qk_layernorm",
                                          "rope_interleave*",
                                          "no_rope_layers",
                                          "alibi",
                                          "num_*experts*",
                                          "*mean_pooling",
                                          "drop_path_rate",
                                          "layerscale_value",
                                          "num_register_tokens",
                                          "interpolate_pos_encoding"};

bool is_config_key_in(const std::string& key, std::span<const char* const> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return matches_pattern(pattern, key); });
}

bool is_switched_off(const YamlNode& value) {
  return value.items.empty() &&
         (value.text.empty() || lower_case(value.text) == "false" || parse_real(value.text) == 0.0);
}

}  // namespace

template <typename T>
T TransformerConfig::noted(const std::string& key, T value) {
  read_.insert(key);
  describe(key, fmt::to_string(value));
  return value;
}

int64_t TransformerConfig::count(const std::string& key, int64_t fallback, double most) {
  return noted(key, fields_.integer(key, {1, most}, fallback));
}

double TransformerConfig::real(const std::string& key, Bounds bounds, double fallback) {
  return noted(key, fields_.real(key, bounds, fallback));
}

bool TransformerConfig::flag(const std::string& key, bool fallback) {
  return noted(key, fields_.boolean(key, fallback));
}

std::string TransformerConfig::choice(const std::string& key, const std::vector<std::string>& words,
                                      std::optional<std::string> fallback) {
  return noted(key, fields_.choice(key, words, std::move(fallback)));
}

Shape TransformerConfig::pair(const std::string& key, int64_t fallback) {
  const Shape given = take(key) != nullptr ? fields_.integers(key, {1, 1 << 16}) : Shape{fallback};
  if (given.empty() || given.size() > 2) throw refuse(key, "one number or [height, width]");
  Shape both = {given.front(), given.back()};
  describe(key, to_string(both));
  return both;
}

std::function<Tensor(Tensor)> TransformerConfig::activation(const std::string& key, const std::string& fallback) {
  static const std::map<std::string, Tensor (*)(Tensor)> functions = {{"gelu", ops::gelu},
                                                                      {"gelu_python", ops::gelu},
                                                                      {"gelu_new", ops::gelu_tanh},
                                                                      {"gelu_fast", ops::gelu_tanh},
                                                                      {"gelu_pytorch_tanh", ops::gelu_tanh},
                                                                      {"silu", ops::silu},
                                                                      {"swish", ops::silu},
                                                                      {"relu", relu},
                                                                      {"tanh", tanh},
                                                                      {"sigmoid", sigmoid}};
  std::vector<std::string> names;
  names.reserve(functions.size());
  for (const auto& [name, function] : functions) names.push_back(name);
  return functions.at(choice(key, names, fallback));
}

const YamlNode* TransformerConfig::take(const std::string& key) {
  read_.insert(key);
  return fields_.find(key);
}

void TransformerConfig::require_architecture(const std::vector<std::string>& names) {
  take("architectures");
  const std::vector<std::string> given = fields_.texts("architectures");
  if (given.empty() || std::ranges::count(names, given.front()) > 0) return;
  throw InputError("{}: 'architectures' has {}, whose head is not supported; it must be {}",
                   fields_.require("architectures").origin, given.front(), fmt::join(names, " or "));
}

std::vector<std::string> TransformerConfig::check_rest(const YamlNode* typed) const {
  std::vector<std::string> lacked;
  std::vector<std::string> unknown;
  for (const YamlNode& entry : map_.items) {
    if (read_.contains(entry.key) || is_config_key_in(entry.key, kIdleConfigKeys) || entry.kind == YamlNode::Kind::Null)
      continue;
    const bool is_neutral_at_one = entry.key == "is_causal" || entry.key == "partial_rotary_factor";
    if (is_neutral_at_one || is_config_key_in(entry.key, kLackedConfigKeys)) {
      if (is_neutral_at_one ? lower_case(entry.text) != "true" && parse_real(entry.text) != 1.0
                            : !is_switched_off(entry))
        lacked.push_back(fmt::format("'{}' ({})", entry.key, entry.origin));
    } else if (typed != nullptr && typed->find(entry.key) != nullptr) {
      throw InputError("{}: the config has no key '{}'; {}", entry.origin, entry.key,
                       suggest(entry.key, {read_.begin(), read_.end()}));
    } else {
      unknown.push_back(entry.key);
    }
  }
  if (!lacked.empty())
    throw InputError("the config has what would change the model's arithmetic and is not supported: {}",
                     fmt::join(lacked, ", "));
  return unknown;
}

}  // namespace soybean
