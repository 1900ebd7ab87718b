#include "train/classifier/training_run.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "engine/core/log.h"
#include "models/model_words.h"
#include "models/yaml/model_file.h"
#include "tiling/report/plan_file.h"
#include "train/classifier/agreement.h"
#include "train/classifier/choose_classes.h"
#include "train/planning.h"

namespace soybean {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ResumePoint, step, seed, shuffle, evaluated, has_weights, has_checkpoint, classes)

namespace {

/// From the folder's checkpoint if there is one; a seed or an order that is not given is that run's.
ResumePoint find_resume_point(const RunChoice& choice, const RunFolder& folder, Job& job) {
  ResumePoint point{.step = folder.logged().step,
                    .seed = choice.seed,
                    .shuffle = !choice.no_shuffle,
                    .has_weights = folder.logged().step > 0};
  if (const std::optional<Checkpoint>& checkpoint = folder.checkpoint()) {
    point = {.step = checkpoint->step(),
             .seed = choice.seed_given ? choice.seed : checkpoint->run().seed,
             .shuffle = point.shuffle && checkpoint->run().shuffle,
             .evaluated = folder.logged().evaluation.has_value(),
             .has_weights = std::filesystem::exists(folder.weights_path()),
             .has_checkpoint = true,
             .classes = checkpoint->run().classes};
  } else if (point.has_weights) {
    point.classes = SafetensorsFile(folder.weights_path()).names("classes");
  }
  return nlohmann::json::parse(
      job.all_gather(nlohmann::json(point).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
                     "finding the checkpoint")
          .front());
}

int64_t choose_steps(const RunChoice& choice, bool has_epochs, const Model& model, const Dataset& data) {
  if (data.size() == Dataset::kEndless) {
    if (!choice.steps) throw InputError("synthetic data has no end; say how long to train with --steps N");
    if (has_epochs) throw InputError("synthetic data has no epochs; use --steps alone");
    return *choice.steps;
  }
  const int64_t of_epochs = steps_of_epochs(model, data);
  return choice.steps && !has_epochs ? *choice.steps : std::min(of_epochs, choice.steps.value_or(of_epochs));
}

Model agreed_model(const ModelChoice& choice, bool has_data, Job& job) {
  Model model = choose_model(choice, has_data);
  agree_on_model(job, model);
  return model;
}

}  // namespace

TrainingRun::TrainingRun(const Devices& devices, const ModelChoice& model, const DataChoice& data, const RunChoice& run)
    : devices_(devices),
      model_(agreed_model(model, data.data != kSynthetic, devices.job())),
      graphs_(graphs_of(model_)),
      folder_(run, model.model, devices.job().leads()),
      point_(find_resume_point(run, folder_, devices.job())) {
  const DataRequest request = choose_data_request(data, devices, model_);
  data_ = choose_data(data, request);
  settle_classes(model, data);

  settings_ = train_settings(model_, *data_.train, choose_steps(run, model.epochs.has_value(), model_, *data_.train),
                             point_.seed);
  settings_.shuffle = point_.shuffle;
  settings_.done = point_.step;
  settings_.checkpoint_every = run.checkpoint_every;
  settings_.loader_threads = request.threads;

  identity_ = {model_in_words(model_),
               model_.recipe.batch,
               data_in_words(*data_.train),
               data_.classes,
               point_.seed,
               point_.shuffle,
               persistent_shapes(*graphs_.planned().graph)};
  folder_.require_same_run(identity_);
  summary_ = {point_.step, point_.step, folder_.logged().loss, folder_.logged().evaluation};
  if (point_.step > 0 && !point_.has_checkpoint && !is_finished()) {
    throw InputError(
        "{} holds a finished run's weights, but no checkpoint to go on from. Start from them with --weights and "
        "another --out, or pass --overwrite.",
        folder_.path().string());
  }
}

void TrainingRun::settle_classes(const ModelChoice& model, const DataChoice& data) {
  if (model.classes == "auto") {
    model_ = with_classes(model_, classes_of(data_));
    graphs_ = graphs_of(model_);
  }
  refuse_one_score(model_);
  const int64_t classes = class_count(model_);
  if (!data_.train) data_.train = make_synthetic_data(model_.input, classes, point_.seed);
  if (point_.step == 0) weights_ = choose_weights(model, graphs_.planned(), point_.seed);
  if (model.classes != "auto")
    adopt_classes(data_, weights_ ? weights_->classes(model_.class_names()) : point_.classes,
                  weights_ && !model.classes);
  check_classes(data, data_, classes);
}

Session& TrainingRun::plan(const PlanSettings& settings, bool timed) {
  return session_.emplace(std::move(graphs_), devices_, settings, point_.seed, timed);
}

void TrainingRun::start() {
  Session& session = session_.value();
  std::vector<Runner::StepKind> kinds = steps_over(*data_.train, session.graphs(), Mode::Training);
  if (data_.held_out)
    std::ranges::copy(steps_over(*data_.held_out, session.graphs(), Mode::Evaluation), std::back_inserter(kinds));
  session.runner().prepare(kinds);
  weights_ ? session.load(*weights_) : session.restore(folder_.checkpoint() ? &*folder_.checkpoint() : nullptr);
  folder_.begin(model_, identity_, format_plan(session.graphs().workload(), session.planning().plan(), model_.name));
}

bool TrainingRun::evaluate_held_out(int64_t step, const RunHooks& hooks) {
  if (!data_.held_out) return true;
  const std::optional<Evaluation> scores =
      evaluate(session_.value().runner(), *data_.held_out, {settings_.loader_threads, hooks.should_stop});
  if (!scores) return false;
  if (!std::isfinite(scores->loss)) {
    throw RunError(
        "the held-out loss became NaN or infinite after step {}. Lower --lr, and check the held-out data for NaN.",
        step);
  }
  summary_.evaluation = scores;
  folder_.record(step, *scores);
  hooks.before_log();
  log_info(fmt::format("held out after step {}: loss {:.4f}  accuracy {:.2f}%  top-5 {:.2f}%", step, scores->loss,
                       100 * scores->accuracy, 100 * scores->top5));
  return true;
}

bool TrainingRun::train(const RunHooks& hooks) {
  Session& session = session_.value();
  TrainHooks loop;
  loop.after_step = [&](const StepRecord& record) {
    folder_.record(record);
    hooks.after_step(record);
    summary_.steps = record.step;
    summary_.loss = record.loss;
    summary_.samples += record.samples;
    summary_.seconds += record.seconds;
  };
  loop.should_stop = hooks.should_stop;
  int64_t saved = settings_.done;
  loop.checkpoint = [&](int64_t step) {
    folder_.save(identity_, session);
    saved = step;
  };
  loop.after_epoch = [&](int64_t step) { return evaluate_held_out(step, hooks); };

  // A checkpoint comes before its evaluation, so the earlier process may have stopped between them.
  const int64_t done = settings_.done;
  const bool owes_evaluation = done > 0 && !point_.evaluated &&
                               (done >= settings_.steps || done % steps_per_epoch(*data_.train, settings_.batch) == 0);
  const auto say_how_to_resume = [&] {
    hooks.before_log();
    log_info(fmt::format("Stopped after step {}, with a checkpoint. To go on, run this again with --out {} --resume.",
                         summary_.steps, folder_.path().string()));
  };
  try {
    if ((owes_evaluation && !loop.after_epoch(done)) ||
        !soybean::train(session.runner(), *data_.train, settings_, loop)) {
      say_how_to_resume();
      return false;
    }
  } catch (const InputError&) {
    if (saved > 0 && saved == summary_.steps) say_how_to_resume();
    throw;
  }
  folder_.finish(session, data_.classes);
  return true;
}

}  // namespace soybean
