#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/hugging_face/modules.h"
#include "models/hugging_face/transformers.h"
#include "ops/ops.h"

namespace soybean {

namespace {

/// Llama 3 slows the turns that are long beside its first context, keeps the short ones, and blends those between.
double llama3_frequency(double frequency, const Fields& rope, int64_t positions) {
  const double factor = rope.real("factor", {1e-6});
  const double low = rope.real("low_freq_factor", {0});
  const double high = rope.real("high_freq_factor", {std::nextafter(low, INFINITY)});
  const double turns =
      rope.real("original_max_position_embeddings", {1}, positions) * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
  return frequency * (kept + (1 - kept) / factor);
}

std::vector<double> rotary_frequencies(TransformerConfig& config, int64_t width, int64_t positions) {
  const YamlNode* newer = config.take("rope_parameters");
  const YamlNode* older = config.take("rope_scaling");
  const Fields rope(older != nullptr ? older : newer, older != nullptr ? "rope_scaling" : "rope_parameters");
  const std::string type =
      rope.choice(rope.find("rope_type") != nullptr ? "rope_type" : "type", {"default", "linear", "llama3"}, "default");
  rope.allow({"rope_type", "type", "rope_theta", "factor", "low_freq_factor", "high_freq_factor",
              "original_max_position_embeddings", "partial_rotary_factor"});
  if (rope.real("partial_rotary_factor", {}, 1) != 1) throw rope.refuse("partial_rotary_factor", "1");
  const double base = rope.real("rope_theta", {1e-6}, config.real("rope_theta", {1e-6}, 10'000));
  std::vector<double> frequencies;
  for (int64_t i = 0; i < width; i += 2) {
    const double plain = std::pow(base, -static_cast<double>(i) / static_cast<double>(width));
    frequencies.push_back(type == "llama3"   ? llama3_frequency(plain, rope, positions)
                          : type == "linear" ? plain / rope.real("factor", {1e-6})
                                             : plain);
  }
  config.describe("rotary", fmt::format("{} from {} to {:.6g}", type, base, frequencies.back()));
  return frequencies;
}

class Llama {
 public:
  explicit Llama(TransformerConfig& config)
      : vocabulary(config.count("vocab_size", 32000)),
        positions(config.count("max_position_embeddings", 2048)),
        is_tied(config.flag("tie_word_embeddings", false)),
        deviation(config.real("initializer_range", {0}, 0.02)),
        features_(config.count("hidden_size", 4096)),
        inner_(config.count("intermediate_size", 11008)),
        blocks_(config.count("num_hidden_layers", 32, kMostBlocks)),
        heads_(config.count("num_attention_heads", 32)),
        kv_heads_(config.count("num_key_value_heads", heads_)),
        width_(config.count("head_dim", features_ / heads_)),
        activation_(config.activation("hidden_act", "silu")),
        eps_(config.real("rms_norm_eps", {0}, 1e-6)),
        dropout_(config.chance("attention_dropout", 0)),
        attention_bias_(config.flag("attention_bias", false)),
        mlp_bias_(config.flag("mlp_bias", false)) {
    if (heads_ % kv_heads_ != 0)
      throw config.refuse("num_key_value_heads", fmt::format("a divisor of the {} heads", heads_));
    if (width_ < 2 || width_ % 2 != 0)
      throw InputError("the config's head_dim, or hidden_size / num_attention_heads, must be even, not {}", width_);
    frequencies_ = rotary_frequencies(config, width_, positions);
    const auto words = static_cast<double>(vocabulary);
    if (config.take("pad_token_id") != nullptr)
      padding_ = (std::llround(config.real("pad_token_id", {-words, words - 1}, 0)) + vocabulary) % vocabulary;
  }

  Tensor operator()(const Tensors& inputs, Builder& builder) const {
    Modules modules(builder, "model.", deviation);
    builder.leave_unread({"*rotary_emb.inv_freq"});
    Tensor x =
        ops::embedding(inputs[0], modules.at("model.embed_tokens").table(vocabulary, features_, is_tied), padding_);
    for (int64_t i = 0; i < blocks_; ++i) x = block(modules, x, inputs[1], fmt::format("model.layers.{}.", i));
    return modules.at("model.norm").rms_norm(x, eps_);
  }

  int64_t vocabulary;
  int64_t positions;
  bool is_tied;
  double deviation;

 private:
  Tensor block(Modules& modules, Tensor x, Tensor mask, const std::string& name) const {
    const Tensor normal = modules.at(name + "input_layernorm").rms_norm(x, eps_);
    const Tensor q = ops::rotary(modules.at(name + "self_attn.q_proj").linear(normal, heads_ * width_, attention_bias_),
                                 frequencies_);
    const Tensor k = ops::rotary(
        modules.at(name + "self_attn.k_proj").linear(normal, kv_heads_ * width_, attention_bias_), frequencies_);
    const Tensor v = modules.at(name + "self_attn.v_proj").linear(normal, kv_heads_ * width_, attention_bias_);
    modules.at(name + "self_attn");
    const Tensor seen =
        ops::attention(q, k, v, {heads_, kv_heads_, true, {}, modules.training_only(dropout_), modules.layer()}, mask);
    x = add(x, modules.at(name + "self_attn.o_proj").linear(seen, features_, attention_bias_));

    const Tensor second = modules.at(name + "post_attention_layernorm").rms_norm(x, eps_);
    const Tensor gate = activation_(modules.at(name + "mlp.gate_proj").linear(second, inner_, mlp_bias_));
    const Tensor wide = multiply(modules.at(name + "mlp.up_proj").linear(second, inner_, mlp_bias_), gate);
    return add(x, modules.at(name + "mlp.down_proj").linear(wide, features_, mlp_bias_));
  }

  int64_t features_;
  int64_t inner_;
  int64_t blocks_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t width_;
  std::function<Tensor(Tensor)> activation_;
  double eps_;
  double dropout_;
  bool attention_bias_;
  bool mlp_bias_;
  std::vector<double> frequencies_;
  std::optional<int64_t> padding_;
};

}  // namespace

Architecture llama_architecture(TransformerConfig& config) {
  config.require_architecture({"LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"});
  const Llama model(config);
  const auto head = [model](Builder& builder) {
    return language_head(builder, "model.embed_tokens.weight", model.is_tied, model.deviation);
  };
  return {.forward = model, .language = {{model.vocabulary, model.positions, head}}};
}

}  // namespace soybean
