#include <algorithm>

#include "engine/core/text.h"
#include "models/hugging_face/modules.h"
#include "models/hugging_face/transformers.h"
#include "models/windows.h"
#include "ops/ops.h"

namespace soybean {

namespace {

/// Layers, but for the two that are a layer and a parameter.
struct VitNames {
  const char* base;
  const char* patches;
  std::array<const char*, 2> class_token;
  std::array<const char*, 2> positions;
  const char* block;
  const char* norm_1;
  const char* attention;
  const char* projection;
  const char* norm_2;
  const char* widen;
  const char* narrow;
  const char* last_norm;
  const char* head;
};

constexpr VitNames kTransformersVit = {"vit.",
                                       "vit.embeddings.patch_embeddings.projection",
                                       {"vit.embeddings", "cls_token"},
                                       {"vit.embeddings", "position_embeddings"},
                                       "vit.encoder.layer.",
                                       "layernorm_before",
                                       "attention.attention",
                                       "attention.output.dense",
                                       "layernorm_after",
                                       "intermediate.dense",
                                       "output.dense",
                                       "vit.layernorm",
                                       "classifier"};
constexpr VitNames kTorchvisionVit = {"",
                                      "conv_proj",
                                      {"", "class_token"},
                                      {"encoder", "pos_embedding"},
                                      "encoder.layers.encoder_layer_",
                                      "ln_1",
                                      "self_attention",
                                      "self_attention.out_proj",
                                      "ln_2",
                                      "mlp.0",
                                      "mlp.3",
                                      "encoder.ln",
                                      "heads.head"};

class Vit {
 public:
  Vit(TransformerConfig& config, int64_t classes, bool as_torchvision)
      : image(config.pair("image_size", 224)),
        channels(config.count("num_channels", 3)),
        names_(as_torchvision ? kTorchvisionVit : kTransformersVit),
        as_torchvision_(as_torchvision),
        classes_(classes),
        patch_(config.pair("patch_size", 16)),
        features_(config.count("hidden_size", 768)),
        inner_(config.count("intermediate_size", 3072)),
        blocks_(config.count("num_hidden_layers", 12, kMostBlocks)),
        heads_(config.count("num_attention_heads", 12)),
        width_(config.count("head_dim", features_ / heads_)),
        activation_(config.activation("hidden_act", "gelu")),
        eps_(config.real("layer_norm_eps", {0}, 1e-12)),
        deviation_(config.real("initializer_range", {0}, 0.02)),
        dropout_(config.chance("hidden_dropout_prob", 0)),
        attention_dropout_(config.chance("attention_probs_dropout_prob", 0)),
        has_qkv_bias_(config.flag("qkv_bias", true)) {
    if (patch_[0] > image[0] || patch_[1] > image[1])
      throw InputError("the config's patch_size, {}, is over its image_size, {}", to_string(patch_), to_string(image));
  }

  Tensor operator()(const Tensors& inputs, Builder& builder) const {
    Modules modules(builder, names_.base, deviation_);
    builder.leave_unread({"*pooler.dense.*"});
    Tensor x = tokens_of(modules, inputs[0]);
    for (int64_t i = 0; i < blocks_; ++i) x = block(modules, x, fmt::format("{}{}.", names_.block, i));
    modules.at(names_.last_norm);
    x = modules.layer_norm(ops::reshape(ops::slice(x, 1, 0, 1), {x.shape()[0], features_}), eps_);
    const auto of_head = [&](const char* role, const Shape& shape, double deviation) {
      return modules.at(names_.head)
          .add(role,
               {.name = "", .shape = shape, .deviation = deviation, .follows_classes = true, .may_be_missing = true});
    };
    const Tensor scores = linear(x, of_head("weight", {classes_, features_}, deviation_));
    return add_bias(scores, of_head("bias", {classes_}, 0));
  }

  Shape image;
  int64_t channels;

 private:
  Tensor tokens_of(Modules& modules, Tensor images) const {
    const Pair patch = {patch_[0], patch_[1]};
    Tensor x = conv(images, modules.at(names_.patches).matrix({features_, channels, patch[0], patch[1]}),
                    make_windows(patch, patch));
    x = add_bias(x, modules.add("bias", {"", {features_}}));
    const Shape grid = x.shape();
    x = ops::permute(ops::reshape(x, {grid[0], features_, grid[2] * grid[3]}), {0, 2, 1});
    const auto learned = [&](const std::array<const char*, 2>& name, int64_t tokens) {
      return modules.at(name[0]).add(name[1], {"", {1, tokens, features_}, deviation_});
    };
    x = concat({ops::expand(learned(names_.class_token, 1), {grid[0], 1, features_}), x}, 1);
    return modules.dropout(ops::plus(x, learned(names_.positions, x.shape()[1])), dropout_);
  }

  Tensors queries_keys_values(Modules& modules, Tensor x, const std::string& name) const {
    const int64_t out = heads_ * width_;
    if (!as_torchvision_) {
      Tensors all;
      for (const char* part : {".query", ".key", ".value"})
        all.push_back(modules.at(name + part).linear(x, out, has_qkv_bias_));
      return all;
    }
    const Tensor fused = ops::linear_in_parts(
        x,
        modules.at(name).add(
            "in_proj_weight",
            {.name = "", .shape = {3, out, features_}, .deviation = deviation_, .stored_shape = {3 * out, features_}}));
    return ops::unbind(
        has_qkv_bias_
            ? ops::plus(fused, modules.add("in_proj_bias", {.name = "", .shape = {3, out}, .stored_shape = {3 * out}}))
            : fused,
        2);
  }

  Tensor block(Modules& modules, Tensor x, const std::string& name) const {
    const Tensors qkv =
        queries_keys_values(modules, modules.at(name + names_.norm_1).layer_norm(x, eps_), name + names_.attention);
    modules.at(name + names_.attention);
    const Tensor seen =
        ops::attention(qkv[0], qkv[1], qkv[2],
                       {heads_, heads_, false, {}, modules.training_only(attention_dropout_), modules.layer()});
    x = add(x, modules.dropout(modules.at(name + names_.projection).linear(seen, features_, true), dropout_));

    const Tensor second = modules.at(name + names_.norm_2).layer_norm(x, eps_);
    const Tensor wide = modules.dropout(activation_(modules.at(name + names_.widen).linear(second, inner_, true)),
                                        as_torchvision_ ? dropout_ : 0);
    return add(x, modules.dropout(modules.at(name + names_.narrow).linear(wide, features_, true), dropout_));
  }

  VitNames names_;
  bool as_torchvision_;
  int64_t classes_;
  Shape patch_;
  int64_t features_;
  int64_t inner_;
  int64_t blocks_;
  int64_t heads_;
  int64_t width_;
  std::function<Tensor(Tensor)> activation_;
  double eps_;
  double deviation_;
  double dropout_;
  double attention_dropout_;
  bool has_qkv_bias_;
};

/// One for each class, by its number.
std::vector<std::string> labels_in(TransformerConfig& config) {
  const YamlNode* labels = config.take("id2label");
  std::vector<std::string> names(labels != nullptr ? labels->items.size() : 0);
  for (size_t i = 0; i < names.size(); ++i) {
    const int64_t number = parse_integer(labels->items[i].key).value_or(-1);
    if (number < 0 || number >= std::ssize(names))
      throw config.refuse("id2label", "a map from the numbers 0, 1 and so on to names");
    names[number] = labels->items[i].text;
  }
  return names;
}

}  // namespace

Architecture vit_architecture(TransformerConfig& config, std::optional<int64_t> classes, bool as_torchvision,
                              Shape& input) {
  config.require_architecture({"ViTForImageClassification", "ViTModel"});
  std::vector<std::string> names = labels_in(config);
  if (!classes)
    classes = config.take("num_labels") != nullptr || names.empty() ? config.count("num_labels", 2) : std::ssize(names);
  // These are what transformers makes up.
  if (std::ssize(names) != classes || names.front() == "LABEL_0") names.clear();
  const Vit model(config, *classes, as_torchvision);
  config.describe("classes", std::to_string(*classes));
  input = {model.channels, model.image[0], model.image[1]};
  return {.forward = model, .classes = names};
}

}  // namespace soybean
