#pragma once

#include <optional>
#include <vector>

#include "train/run/loop.h"

namespace soybean {

struct Evaluation {
  double loss = 0;
  /// Under bce, the share of outputs on their target's side of a half. A regression has none.
  std::optional<double> accuracy;
  /// The top-5 accuracy; only under cross-entropy.
  std::optional<double> top5;
  int64_t samples = 0;
  /// For a loss per position, the number of labels that were not ignored.
  int64_t labels = 0;
};

/// What was right and wrong for each class, or under bce for each output.
struct ClassCounts {
  static constexpr int64_t kMostConfused = 100;

  struct Counts {
    int64_t samples = 0;
    int64_t predicted = 0;
    int64_t right = 0;
  };
  std::vector<Counts> classes;
  /// The samples of each class, by the class that was predicted. Only under cross-entropy, with few classes.
  std::vector<std::vector<int64_t>> confusion;
};

/// Scores the model on `data`. Gives nothing if it was asked to stop.
std::optional<Evaluation> evaluate(Runner& runner, const Dataset& data, const ScoreSettings& settings,
                                   ClassCounts* counts = nullptr);

/// The class with the highest score at each position of one sample, of scores whose batch has this shape.
std::vector<int64_t> best_classes(std::span<const float> scores, const Shape& batch);

}  // namespace soybean
