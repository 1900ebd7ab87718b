#include "models/yaml/training_keys.h"

#include "engine/core/fields.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr Bounds kTrainingCount = {1, 1 << 30};

Sgd read_sgd(const Fields& fields) {
  fields.allow({"type", "lr", "momentum", "dampening", "weight_decay", "nesterov", "groups"});
  const Sgd sgd{fields.real("momentum", {0}, 0), fields.real("dampening", {0, 1}, 0),
                fields.real("weight_decay", {0}, 0), fields.boolean("nesterov", false)};
  if (sgd.nesterov && (sgd.momentum == 0 || sgd.dampening != 0))
    throw fields.refuse("nesterov", "false unless there is momentum and no dampening");
  return sgd;
}

template <typename AdamKind>
AdamKind read_adam(const Fields& fields, const std::string& type) {
  if (const YamlNode* momentum = fields.find("momentum")) {
    throw InputError(
        "{0}: optimizer {1} has no key 'momentum'; remove it, or replace the whole optimizer with --set "
        "'train.optimizer={{type: {1}}}'",
        momentum->origin, type);
  }
  fields.allow({"type", "lr", "betas", "eps", "weight_decay", "groups"});
  AdamKind adam;
  if (fields.find("betas") != nullptr) {
    const std::vector<double> betas = fields.reals("betas", {0, 1});
    if (betas.size() != 2 || betas[0] == 1 || betas[1] == 1) throw fields.refuse("betas", "two numbers below 1");
    adam.beta1 = betas[0];
    adam.beta2 = betas[1];
  }
  adam.eps = fields.real("eps", {0}, adam.eps);
  adam.weight_decay = fields.real("weight_decay", {0}, adam.weight_decay);
  return adam;
}

OptimizerGroup read_optimizer_group(const YamlNode* node) {
  const Fields fields(node, "a group of the optimizer");
  fields.allow({"match", "weight_decay", "lr_scale"});
  OptimizerGroup group{fields.texts("match"), {}, fields.real("lr_scale", {0}, 1)};
  if (group.match.empty()) throw fields.refuse("match", "one or more patterns");
  if (fields.find("weight_decay") != nullptr) group.weight_decay = fields.real("weight_decay", {0});
  return group;
}

void read_optimizer(const YamlNode& node, Model& model) {
  const std::string type = Fields(&node, "the optimizer").choice("type", {"sgd", "adam", "adamw"}, "sgd");
  const Fields fields(&node, "optimizer " + type);
  if (type == "sgd") model.recipe.optimizer = read_sgd(fields);
  if (type == "adam") model.recipe.optimizer = read_adam<Adam>(fields, type);
  if (type == "adamw") model.recipe.optimizer = read_adam<AdamW>(fields, type);
  model.lr = fields.real("lr", {0}, Model().lr);
  for (const YamlNode* group : fields.list("groups")) model.recipe.groups.push_back(read_optimizer_group(group));
}

LrSchedule read_schedule(const YamlNode& node) {
  const std::string type =
      Fields(&node, "the schedule").choice("type", {LrSchedule::kNames.begin(), LrSchedule::kNames.end()}, "constant");
  const Fields fields(&node, "schedule " + type);
  // The keys of `step` are allowed with any type, so that --set train.schedule.type=... works on every model.
  fields.allow({"type", "warmup_steps", "every_epochs", "gamma"});
  LrSchedule schedule;
  schedule.warmup_steps = fields.integer("warmup_steps", {0}, 0);
  schedule.gamma = fields.real("gamma", {0}, schedule.gamma);
  schedule.every_epochs =
      fields.integer("every_epochs", kTrainingCount, type == "step" ? std::nullopt : std::optional<int64_t>(1));
  schedule.kind =
      static_cast<LrSchedule::Kind>(std::ranges::find(LrSchedule::kNames, type) - LrSchedule::kNames.begin());
  return schedule;
}

Loss read_loss(const YamlNode& node) {
  const std::vector<std::string> names(Loss::kNames.begin(), Loss::kNames.end());
  const std::string type = Fields(&node, "the loss").choice("type", names, names.front());
  const Fields fields(&node, "loss " + type);
  Loss loss{static_cast<Loss::Kind>(std::ranges::find(names, type) - names.begin())};
  if (loss.kind != Loss::Kind::CrossEntropy) {
    fields.allow({"type"});
    return loss;
  }
  fields.allow({"type", "label_smoothing", "class_weights", "per_position"});
  loss.per_position = fields.boolean("per_position", false);
  loss.label_smoothing = fields.real("label_smoothing", {0, 1}, 0);
  const YamlNode* weights = fields.find("class_weights");
  loss.balanced = weights != nullptr && lower_case(weights->text) == "balanced";
  if (weights == nullptr || loss.balanced) return loss;
  if (weights->kind == YamlNode::Kind::List) loss.class_weights = fields.reals("class_weights", {0, 1e30});
  if (std::ranges::none_of(loss.class_weights, [](double weight) { return weight > 0; }))
    throw fields.refuse("class_weights", "'balanced', or a list with a number for each class, not all 0");
  return loss;
}

}  // namespace

YamlNode typed_map(const YamlNode* node) {
  if (node == nullptr) return {YamlNode::Kind::Map, "", "", "", {}};
  if (node->kind != YamlNode::Kind::Scalar) return *node;
  return {YamlNode::Kind::Map, node->origin, "", "", {{node->kind, node->origin, "type", node->text, {}}}};
}

void read_training(const YamlNode* node, Model& model) {
  const Fields fields(node, "train");
  fields.allow({"batch", "microbatches", "clip_norm", "epochs", "loss", "optimizer", "schedule", "freeze", "ema",
                "keep_best", "patience"});
  model.recipe = {};
  model.recipe.batch = fields.integer("batch", kTrainingCount, model.recipe.batch);
  model.recipe.microbatches = fields.integer("microbatches", kTrainingCount, 1);
  model.recipe.microbatches_are_given = fields.find("microbatches") != nullptr;
  model.recipe.clip_norm = fields.real("clip_norm", {0}, 0);
  model.recipe.frozen = fields.texts("freeze");
  model.recipe.ema = fields.real("ema", {0, 1}, 0);
  if (model.recipe.ema == 1) throw fields.refuse("ema", "below 1");
  model.epochs = fields.integer("epochs", kTrainingCount, 1);
  read_optimizer(typed_map(fields.find("optimizer")), model);
  model.schedule = read_schedule(typed_map(fields.find("schedule")));
  model.loss = read_loss(typed_map(fields.find("loss")));
  model.keep_best = fields.choice("keep_best", {"val_accuracy", "val_loss"}, "");
  if (model.keep_best == "val_accuracy" && model.loss.is_regression())
    throw fields.refuse("keep_best", "val_loss, since a regression has no accuracy");
  model.patience = fields.integer("patience", {0}, 0);
}

}  // namespace soybean
