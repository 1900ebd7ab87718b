#include "apps/agreement.h"

#include <fmt/ranges.h>

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "models/yaml/model_file.h"

namespace soybean {

void agree_on_flags(const Options& options) {
  const auto agree = [&](const char* flag, const auto& value) {
    options.job->require_same(flag, fmt::format("{}", value));
  };
  agree("--seed", options.seed);
  agree("--steps", options.steps.value_or(0));
  agree("--no-shuffle", options.no_shuffle);
  agree("--weights", options.weights.has_value());
  agree("--resume", options.resume);
  agree("--checkpoint-every", options.checkpoint_every);
  agree("--skip-bad-images", options.skip_bad_images);
  agree("--val", options.val.has_value());
  agree("--trace", options.trace.has_value());
  agree("--layers", options.layers);
  agree("--strategies", join(options.strategies, ","));
}

void agree_on_model(Job& job, const Model& model) {
  job.require_same("the batch", std::to_string(model.batch));
  // An ONNX file may lie elsewhere on each machine.
  YamlNode file = model.file;
  if (YamlNode* onnx = file.find("onnx")) onnx->text = join(model_in_words(model), ";");
  job.require_same("the model", fmt::format("{} ({})", model.name, short_hash(Random::hash(format_yaml(file)))));
}

void agree_on_data(Job& job, const Dataset* data) {
  if (job.size() == 1) return;
  job.require_same("the data", data == nullptr ? "none" : data_in_words(*data));
}

void agree_on_plan(Job& job, const Plan& plan, const std::string& name) {
  job.require_same(
      "the plan", fmt::format("{} ({})", name, short_hash(Random::hash(fmt::format("{} {}", plan.cuts, plan.splits)))));
}

}  // namespace soybean
