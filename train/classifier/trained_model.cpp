#include "train/classifier/trained_model.h"

#include "models/yaml/model_file.h"
#include "train/classifier/agreement.h"

namespace soybean {
namespace {

Model choose_trained_model(ModelChoice choice) {
  // Here the weights settle the count.
  if (choice.classes == "auto") choice.classes.reset();
  Model model = choose_model(choice);
  if (!choice.weights && model.imported && model.file.find("classes") == nullptr) return model;
  if (!choice.weights) throw InputError("--weights is required: give the model.safetensors of a run");
  const std::optional<int64_t> classes =
      choice.classes ? std::nullopt : classes_in_weights(*choice.weights, build_network(model, 1, Mode::Prediction));
  return classes ? with_classes(model, *classes) : model;
}

}  // namespace

TrainedModel::TrainedModel(const ModelChoice& choice, Job& job)
    : model(choose_trained_model(choice)),
      network(build_network(model, model.recipe.batch, Mode::Evaluation)),
      weights(choice.weights ? StartingWeights(network, 0, *choice.weights, false) : StartingWeights(network, 0)),
      classes(weights.classes(model.class_names())) {
  refuse_one_score(model);
  agree_on_model(job, model);
}

Session TrainedModel::load(const Devices& devices, const PlanSettings& settings, const Dataset& data, Mode mode) const {
  // A saved plan is a training step's. Any other is best made for the forward pass that will run.
  const Recipe forward{.batch = std::min(divide_up(model.recipe.batch, model.recipe.microbatches), data.size())};
  Session session(settings.plan ? graphs_of(model) : ModelGraphs(define_classifier(model), forward, mode), devices,
                  settings, 0);
  session.runner().prepare(steps_over(data, session.graphs(), mode));
  session.load(weights);
  return session;
}

}  // namespace soybean
