#include "train/run/training_run.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <utility>

#include <fmt/format.h>

#include "engine/core/log.h"
#include "engine/core/text.h"
#include "models/advice.h"
#include "models/model_words.h"
#include "models/yaml/model_file.h"
#include "tiling/report/plan_file.h"
#include "train/planning.h"
#include "train/run/agreement.h"
#include "train/run/choose_classes.h"
#include "train/run/description.h"

namespace soybean {

namespace {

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
  flags_ = {{"precision", devices.precision_name()},
            {"validation", data_.held_out ? data_in_words(*data_.held_out) : "none"}};
  settle_classes(model, data);
  description_ = describe_run(model_, data.val_fraction, flags_["validation"]);

  // transformers asks whose layout the weights have.
  if (model_.hugging_face() != nullptr) description_["format"] = "pt";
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
  folder_.require_same_run(identity_, graphs_.planned());
  summary_ = {point_.step, point_.step, folder_.logged().loss, folder_.logged().evaluation};
  settle_best();
  if (point_.step > 0 && !point_.has_checkpoint && !is_finished()) {
    throw InputError(
        "{} holds a finished run's weights, but no checkpoint to go on from. Start from them with --weights and "
        "another --out, or pass --overwrite.",
        folder_.path().string());
  }
}

void TrainingRun::settle_classes(const ModelChoice& model, const DataChoice& data) {
  if (model.classes == "auto" || model_.is_language()) {
    model_ = model.classes == "auto" ? with_classes(model_, classes_of(data_, model_)) : fitted_to_rows(model_, data_);
    model_ = with_frozen_type(std::move(model_), model);
    graphs_ = graphs_of(model_);
  }
  refuse_one_score(model_);
  if (!data_.train) data_.train = synthetic_data_for(model_, point_.seed);
  if (point_.step == 0) weights_ = choose_weights(model, model_, graphs_.planned(), point_.seed);
  if (const auto* source = model_.hugging_face();
      weights_ && source != nullptr && !source->folder.empty() && !weights_file_of(model, model_)) {
    if (model.is_run)
      throw InputError("the run in {} has neither weights nor a checkpoint yet; give the model that it started from",
                       std::filesystem::path(model.model).parent_path().string());
    data_.warnings.push_back(
        fmt::format("{} has no model.safetensors, so the weights start at random", source->folder.string()));
  }
  if (model.classes != "auto") {
    std::vector<std::string> stored = weights_ ? weights_->classes(model_.class_names()) : point_.classes;
    if (stored.empty() && weights_ && weights_->has_stored_head()) {
      stored = numbered_classes(data, data_, class_count(model_));
      // Where the numbers change no label, outputs that the data lacks stay without names.
      if (!stored.empty() && std::equal(data_.classes.begin(), data_.classes.end(), stored.begin())) stored.clear();
    }
    adopt_classes(data_, stored, weights_ && !model.classes);
  }
  check_classes(data, data_, model_);
  if (const std::vector<std::string> stored = weights_ ? weights_->classes(model_.class_names()) : data_.classes;
      !stored.empty() && !data_.classes.empty() && stored != data_.classes)
    data_.warnings.push_back(fmt::format(
        "the weights' outputs were for {}, and now stand for {}, so the last layer starts from wrong answers",
        join_some(stored), join_some(data_.classes)));
  if (model_.loss.balanced) model_ = with_balanced_weights(model_, *data_.train);
  // It refuses a wrong number of class weights.
  static_cast<void>(TargetRule(*graphs_.planned().graph, model_.loss));
  data_.train = make_mixed_data(std::move(data_.train), model_.preprocessing.mixing, model_.input);
}

void TrainingRun::settle_best() {
  if (!data_.held_out && (!model_.keep_best.empty() || model_.patience > 0))
    throw InputError("train.{} needs validation data; give --val or --val-fraction",
                     model_.patience > 0 ? "patience" : "keep_best");
  best_ = BestScore(model_, flags_["validation"], point_.notes);
  // A checkpoint comes before its step's evaluation.
  const Evaluation last{point_.val_loss, point_.val_accuracy, {}};
  const bool was_best = point_.evaluated && best_.is_beaten_by(last);
  if (point_.evaluated && ends_epoch(point_.step) && best_.goes_on()) best_.end_epoch(point_.step, last);
  if (!model_.keep_best.empty())
    summary_.best_step = was_best && best_.goes_on() && point_.step >= settings_.steps ? point_.step : best_.step();
  summary_.stopped_early = best_.is_out_of_patience() && point_.step < settings_.steps;
}

std::vector<std::string> TrainingRun::find_warnings() const {
  std::vector<std::string> warnings = advice_on_training(model_);
  const auto add = [&](const std::vector<std::string>& lines, const char* lead = "") {
    for (const std::string& line : lines) warnings.push_back(lead + line);
  };
  if (data_.train->pixel_scale()) add(advice_on_pixels(model_));
  if (weights_ && weights_->trains_stored(*session_.value().graphs().planned().graph))
    add(advice_on_fine_tuning(model_));
  if (weights_)
    add(weights_->metadata().empty() ? differences_from_export(model_)
                                     : differences_from(weights_->metadata(), model_));
  add(changed_settings(folder_, model_, flags_), "in the resumed run, ");
  return warnings;
}

Session& TrainingRun::plan(const PlanSettings& settings, bool timed) {
  graphs_.expect_epochs_of(data_.train->size());
  return session_.emplace(std::move(graphs_), devices_, settings, point_.seed, timed);
}

void TrainingRun::start() {
  Session& session = session_.value();
  std::vector<StepKind> kinds = steps_over(*data_.train, session.graphs(), Mode::Training);
  if (data_.held_out)
    std::ranges::copy(steps_over(*data_.held_out, session.graphs(), Mode::Evaluation), std::back_inserter(kinds));
  session.runner().prepare(kinds);
  weights_ ? session.load(*weights_) : session.restore(folder_.checkpoint() ? &*folder_.checkpoint() : nullptr);
  warnings_ = find_warnings();
  folder_.begin(model_, identity_, format_plan(session.graphs().workload(), session.planning().plan(), model_.name));
  if (point_.step < settings_.steps) folder_.restore_epoch_best();
}

bool TrainingRun::evaluate_held_out(int64_t step, const RunHooks& hooks) {
  if (!data_.held_out) return true;
  const std::optional<Evaluation> scores =
      evaluate(session_.value().runner(), *data_.held_out, {settings_.loader_threads, hooks.should_stop, model_.loss});
  if (!scores) return false;
  if (!std::isfinite(scores->loss)) {
    throw Diverged(
        "the validation loss became NaN or infinite after step {}. Lower --lr, and check the validation data for NaN.",
        step);
  }
  summary_.evaluation = scores;
  // The weights come before the line, which says that the evaluation need not be repeated.
  const bool is_best = !model_.keep_best.empty() && best_.is_beaten_by(*scores);
  if (is_best) {
    folder_.save_best(session_.value(), weights_options(), ends_epoch(step));
    summary_.best_step = step;
  }
  // A run that is cut short and resumed has evaluations that an unbroken one lacks, so those do not count.
  if (ends_epoch(step)) best_.end_epoch(step, *scores);
  folder_.record(step, *scores);
  hooks.before_log();
  log_info(fmt::format("{} after step {}: loss {:.4f}{}{}{}", data_.held_out_name(), step, scores->loss,
                       scores->accuracy ? fmt::format("  accuracy {:.2f}%", 100 * *scores->accuracy) : "",
                       scores->top5 ? fmt::format("  top-5 {:.2f}%", 100 * *scores->top5) : "",
                       is_best ? "  (best so far)" : ""));
  summary_.stopped_early = best_.is_out_of_patience() && step < settings_.steps;
  return !summary_.stopped_early;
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
    identity_.notes = best_.notes();
    identity_.notes.insert(description_.begin(), description_.end());
    identity_.notes.insert(flags_.begin(), flags_.end());
    folder_.save(identity_, session);
    saved = step;
  };
  loop.after_epoch = [&](int64_t step) { return evaluate_held_out(step, hooks); };

  // A checkpoint comes before its evaluation, so the earlier process may have stopped between them.
  const int64_t done = settings_.done;
  const bool owes_evaluation = done > 0 && !point_.evaluated && (done >= settings_.steps || ends_epoch(done));
  const auto say_how_to_resume = [&] {
    hooks.before_log();
    log_info(fmt::format("Stopped after step {}, with a checkpoint. To go on, run this again with --out {} --resume.",
                         summary_.steps, folder_.path().string()));
  };
  try {
    const bool is_whole = !summary_.stopped_early && (!owes_evaluation || loop.after_epoch(done)) &&
                          soybean::train(session.runner(), *data_.train, settings_, loop);
    if (!is_whole && !summary_.stopped_early) {
      say_how_to_resume();
      return false;
    }
  } catch (const InputError&) {
    if (saved > 0 && saved == summary_.steps) say_how_to_resume();
    throw;
  } catch (const Diverged& error) {
    throw RunError("{}{}", error.what(), folder_.way_back(saved, saved < summary_.steps));
  }
  folder_.finish(session, weights_options());
  return true;
}

}  // namespace soybean
