#pragma once

#include <optional>
#include <string>

#include "data/safetensors.h"
#include "train/run/evaluation.h"

namespace soybean {

/// A run's best held-out score at the end of an epoch, and how many epochs have gone by without a better one.
class BestScore {
 public:
  BestScore() = default;
  /// Goes on from a checkpoint's `notes`, if those are of the same score on the same held-out `data`.
  BestScore(const Model& model, const std::string& data, const Metadata& notes);

  /// Whether the notes had a comparable score to go on from.
  bool goes_on() const { return goes_on_; }
  bool is_beaten_by(const Evaluation& scores) const;
  void end_epoch(int64_t step, const Evaluation& scores);
  bool is_out_of_patience() const { return patience_ > 0 && epochs_since_ >= patience_; }

  /// The step of the best score; 0 before the first score.
  int64_t step() const { return step_; }

  double score_of(const Evaluation& scores) const {
    return key_ == "val_loss" ? scores.loss : scores.accuracy.value_or(0);
  }

  /// The notes for a checkpoint, from which a resumed run goes on.
  Metadata notes() const;

 private:
  /// "val_loss" or "val_accuracy"
  std::string key_;
  /// All that makes two scores comparable, and two runs' best weights the same files.
  std::string contest_;
  bool goes_on_ = false;
  int64_t patience_ = 0;
  int64_t step_ = 0;
  double score_ = 0;
  int64_t epochs_since_ = 0;
};

}  // namespace soybean
