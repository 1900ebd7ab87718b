#include <cmath>

#include "models/hugging_face/modules.h"
#include "models/hugging_face/transformers.h"
#include "ops/ops.h"

namespace soybean {

namespace {

class Gpt2 {
 public:
  explicit Gpt2(TransformerConfig& config)
      : vocabulary(config.count("vocab_size", 50257)),
        positions(config.count(name_in(config, "n_positions", "max_position_embeddings"), 1024)),
        is_tied(config.flag("tie_word_embeddings", true)),
        deviation(config.real("initializer_range", {0}, 0.02)),
        features_(config.count(name_in(config, "n_embd", "hidden_size"), 768)),
        blocks_(config.count(name_in(config, "n_layer", "num_hidden_layers"), 12, kMostBlocks)),
        heads_(config.count(name_in(config, "n_head", "num_attention_heads"), 12)),
        inner_(config.count("n_inner", 4 * features_)),
        activation_(config.activation("activation_function", "gelu_new")),
        eps_(config.real("layer_norm_epsilon", {0}, 1e-5)),
        embedding_dropout_(config.chance("embd_pdrop", 0.1)),
        attention_dropout_(config.chance("attn_pdrop", 0.1)),
        residual_dropout_(config.chance("resid_pdrop", 0.1)),
        scales_(config.flag("scale_attn_weights", true)),
        scales_by_block_(config.flag("scale_attn_by_inverse_layer_idx", false)) {
    if (features_ % heads_ != 0)
      throw InputError("the config's n_head, {}, must divide its n_embd, {}", heads_, features_);
  }

  Tensor operator()(const Tensors& inputs, Builder& builder) const {
    Modules modules(builder, "transformer.", deviation);
    builder.leave_unread({"*.attn.bias", "*.attn.masked_bias"});
    const Tensor words = ops::embedding(inputs[0], modules.at("transformer.wte").table(vocabulary, features_, is_tied));
    const Tensor by_position =
        ops::slice(modules.at("transformer.wpe").matrix({positions, features_}), 0, 0, words.shape()[1]);
    Tensor x = modules.dropout(ops::plus(words, by_position), embedding_dropout_);
    for (int64_t i = 0; i < blocks_; ++i) x = block(modules, x, inputs[1], i);
    return modules.at("transformer.ln_f").layer_norm(x, eps_);
  }

  int64_t vocabulary;
  int64_t positions;
  bool is_tied;
  double deviation;

 private:
  /// transformers takes some keys under the name that its other models have for them.
  static std::string name_in(TransformerConfig& config, const std::string& own, const std::string& common) {
    config.take(own);
    return config.take(common) != nullptr ? common : own;
  }

  /// The outputs are added to the residual stream, so they start smaller in a deeper model.
  Tensor into_stream(Modules& modules, Tensor stream, Tensor x) const {
    const Tensor weight = modules.add(
        "weight", {"", {x.shape().back(), features_}, deviation / std::sqrt(2 * static_cast<double>(blocks_))});
    return add(stream, modules.dropout(modules.with_bias(ops::project(x, weight)), residual_dropout_));
  }

  Tensor block(Modules& modules, Tensor x, Tensor mask, int64_t number) const {
    const std::string name = fmt::format("transformer.h.{}.", number);
    const Tensor normal = modules.at(name + "ln_1").layer_norm(x, eps_);
    modules.at(name + "attn.c_attn");
    const Tensor fused = ops::project(normal, modules.add("weight", {.name = "",
                                                                     .shape = {features_, 3, features_},
                                                                     .deviation = deviation,
                                                                     .stored_shape = {features_, 3 * features_}}));
    const Tensors qkv = ops::unbind(
        ops::plus(fused, modules.add("bias", {.name = "", .shape = {3, features_}, .stored_shape = {3 * features_}})),
        2);
    const double scale = (scales_ ? std::sqrt(static_cast<double>(heads_) / static_cast<double>(features_)) : 1) /
                         static_cast<double>(scales_by_block_ ? number + 1 : 1);
    modules.at(name + "attn");
    const Tensor seen =
        ops::attention(qkv[0], qkv[1], qkv[2],
                       {heads_, heads_, true, scale, modules.training_only(attention_dropout_), modules.layer()}, mask);
    x = into_stream(modules.at(name + "attn.c_proj"), x, seen);

    const Tensor second = modules.at(name + "ln_2").layer_norm(x, eps_);
    const Tensor wide =
        activation_(modules.with_bias(ops::project(second, modules.at(name + "mlp.c_fc").matrix({features_, inner_}))));
    return into_stream(modules.at(name + "mlp.c_proj"), x, wide);
  }

  int64_t features_;
  int64_t blocks_;
  int64_t heads_;
  int64_t inner_;
  std::function<Tensor(Tensor)> activation_;
  double eps_;
  double embedding_dropout_;
  double attention_dropout_;
  double residual_dropout_;
  bool scales_;
  bool scales_by_block_;
};

}  // namespace

Architecture gpt2_architecture(TransformerConfig& config) {
  config.require_architecture({"GPT2LMHeadModel", "GPT2Model"});
  const Gpt2 model(config);
  const auto head = [model](Builder& builder) {
    return language_head(builder, "transformer.wte.weight", model.is_tied, model.deviation);
  };
  return {.forward = model, .language = {{model.vocabulary, model.positions, head}}};
}

}  // namespace soybean
