#include "train/run/best_score.h"

#include <fmt/ranges.h>
#include "engine/core/text.h"

namespace soybean {

BestScore::BestScore(const Model& model, const std::string& data, const Metadata& notes)
    : key_(model.keep_best.empty() ? "val_loss" : model.keep_best), patience_(model.patience) {
  if (model.keep_best.empty() && patience_ == 0) return;
  contest_ = fmt::format("{} {} on {}", model.keep_best.empty() ? "watched" : "kept", key_, data);
  if (key_ == "val_loss")
    contest_ += fmt::format(" by {} {} [{}]", model.loss.name(), model.loss.label_smoothing,
                            fmt::join(model.loss.class_weights, ","));
  const auto note = [&](const char* name) { return notes.contains(name) ? notes.at(name) : ""; };
  goes_on_ = note("best") == contest_;
  if (!goes_on_) return;
  step_ = parse_integer(note("best_step")).value_or(0);
  score_ = parse_real(note("best_score")).value_or(0);
  epochs_since_ = parse_integer(note("epochs_since_best")).value_or(0);
}

bool BestScore::is_beaten_by(const Evaluation& scores) const {
  return step_ == 0 || (key_ == "val_loss" ? score_of(scores) < score_ : score_of(scores) > score_);
}

void BestScore::end_epoch(int64_t step, const Evaluation& scores) {
  ++epochs_since_;
  if (!is_beaten_by(scores)) return;
  step_ = step;
  score_ = score_of(scores);
  epochs_since_ = 0;
}

Metadata BestScore::notes() const {
  if (contest_.empty()) return {};
  return {{"best", contest_},
          {"best_step", std::to_string(step_)},
          {"best_score", fmt::to_string(score_)},
          {"epochs_since_best", std::to_string(epochs_since_)}};
}

}  // namespace soybean
