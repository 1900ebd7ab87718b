#include "apps/trained_model.h"

#include "apps/agreement.h"
#include "apps/choose.h"
#include "models/yaml/model_file.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

Model choose_trained_model(Options options) {
  // Here the weights settle the count.
  if (options.classes == "auto") options.classes.reset();
  Model model = choose_model(options);
  if (!options.weights && model.imported && model.file.find("classes") == nullptr) return model;
  if (!options.weights) throw InputError("--weights is required: give the model.safetensors of a run");
  const std::optional<int64_t> classes =
      options.classes ? std::nullopt : classes_in_weights(*options.weights, build_network(model, 1, Mode::Prediction));
  return classes ? with_classes(model, *classes) : model;
}

}  // namespace

TrainedModel::TrainedModel(const Options& options)
    : model(choose_trained_model(options)),
      network(build_network(model, model.batch, Mode::Evaluation)),
      weights(options.weights ? StartingWeights(network, 0, *options.weights, false) : StartingWeights(network, 0)),
      classes(weights.classes()) {
  refuse_one_score(model, network);
  agree_on_flags(options);
  agree_on_model(*options.job, model);
}

Runner TrainedModel::load(const Options& options, const DeviceChoice& devices, const Dataset& data, Mode mode) const {
  // A saved plan is a training step's. Any other is best made for the forward pass that will run.
  const Network planned =
      options.plan ? build_network(model, model.batch) : build_network(model, std::min(model.batch, data.size()), mode);
  PlanRequest request = choose_request(options, devices, model, *planned.graph);
  const Plan plan = choose_plan(options, devices, *planned.graph, request).plan;
  agree_on_plan(*options.job, plan, plan_name(options));
  Runner runner(model, planned, plan, devices.make_backend(), data, mode, {false, request.memory_limit});
  load_weights(weights, *runner.executor);
  return runner;
}

}  // namespace soybean
