#include "train/run/trained_model.h"

#include "engine/core/log.h"
#include "models/advice.h"
#include "models/onnx/import.h"
#include "models/settings_words.h"
#include "models/yaml/model_file.h"
#include "train/run/agreement.h"
#include "train/run/description.h"
#include "train/run/run_files.h"

namespace soybean {
namespace {

/// It fills in the weights that the model comes with.
Model choose_trained_model(ModelChoice& choice) {
  // Here the weights settle the count.
  if (choice.classes == "auto") choice.classes.reset();
  const Metadata description = choice.weights ? WeightsFile(*choice.weights).first().metadata() : Metadata();
  // An ONNX file may leave its size free.
  if (const auto input = description.find(std::string(kSettingPrefix) + "input");
      input != description.end() && looks_like_onnx(choice.model))
    choice.overrides.insert(choice.overrides.begin(), "input=" + input->second);
  Model model = choose_model(choice);
  choice.weights = weights_file_of(choice, model);
  std::vector<std::string> warnings;
  if (choice.weights) {
    model = adopt_description(description, std::move(model), choice.overrides, warnings);
  } else {
    warnings = differences_from_export(model);
  }
  if (choice.is_run && choice.weights && std::filesystem::path(*choice.weights).filename() == kCheckpointFile)
    warnings.emplace_back("the run has not finished, so its checkpoint's weights are used");
  for (const std::string& warning : warnings) log_warning(warning);
  if (!choice.weights && model.imported && model.file.find("classes") == nullptr) return model;
  if (!choice.weights)
    throw InputError("--weights is required: give the model.safetensors of a run, or a finished run's folder as MODEL");
  const std::optional<int64_t> classes =
      choice.classes ? std::nullopt : classes_in_weights(*choice.weights, build_network(model, 1, Mode::Prediction));
  return classes ? with_classes(model, *classes) : model;
}

}  // namespace

TrainedModel::TrainedModel(ModelChoice choice, Job& job)
    : model(choose_trained_model(choice)),
      network(build_network(model, model.recipe.batch, Mode::Evaluation)),
      weights(choice.weights ? StartingWeights(network, 0, *choice.weights, false) : StartingWeights(network, 0)),
      classes(weights.classes(model.class_names())) {
  refuse_one_score(model);
  agree_on_model(job, model);
}

DataRequest TrainedModel::data_request(const DataChoice& choice, const Devices& devices) const {
  DataRequest request = choose_data_request(choice, devices, model);
  request.parts = choice.val_fraction ? DataRequest::Parts::Training : DataRequest::Parts::Scored;
  request.known_classes = classes;
  return request;
}

Session TrainedModel::load(const Devices& devices, const PlanSettings& settings, const Dataset& data, Mode mode) const {
  for (const std::string& warning : data.pixel_scale() ? advice_on_pixels(model) : std::vector<std::string>())
    log_warning(warning);
  // A saved plan is a training step's. Any other is best made for the forward pass that will run.
  const Recipe forward{.batch = std::min(divide_up(model.recipe.batch, model.recipe.microbatches), data.size())};
  Session session(settings.plan ? graphs_of(model) : ModelGraphs(define_classifier(model), forward, mode), devices,
                  settings, 0);
  session.runner().prepare(steps_over(data, session.graphs(), mode));
  session.load(weights);
  return session;
}

}  // namespace soybean
