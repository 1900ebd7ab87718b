#include "train/run/evaluation.h"

#include <algorithm>
#include <numeric>

namespace soybean {
namespace {

/// How many classes score above the label's, or tie with it from a lower place. NaN counts against it.
int64_t rank_of(std::span<const float> scores, int64_t label) {
  int64_t ahead = 0;
  for (int64_t k = 0; k < std::ssize(scores); ++k)
    ahead += (k < label ? scores[k] < scores[label] : scores[k] <= scores[label]) ? 0 : 1;
  return ahead;
}

void count_choice(std::span<const float> scores, int64_t label, ClassCounts& counts) {
  const int64_t predicted = std::ranges::max_element(scores) - scores.begin();
  ++counts.classes[label].samples;
  ++counts.classes[predicted].predicted;
  counts.classes[label].right += predicted == label ? 1 : 0;
  if (std::ssize(scores) > ClassCounts::kMostConfused) return;
  counts.confusion.resize(scores.size(), std::vector<int64_t>(scores.size()));
  ++counts.confusion[label][predicted];
}

/// Returns the share of the outputs that are right.
double count_answers(std::span<const float> scores, const Dataset& data, int64_t sample, ClassCounts& counts) {
  const std::span<const float> targets = data.target(sample);
  int64_t right = 0;
  for (int64_t k = 0; k < std::ssize(scores); ++k) {
    const bool is = !targets.empty() ? targets[k] > 0.5F : data.label(sample) == (scores.size() == 1 ? 1 : k);
    const bool says = scores[k] > 0;
    right += is == says ? 1 : 0;
    ClassCounts::Counts& own = counts.classes[k];
    own = {own.samples + (is ? 1 : 0), own.predicted + (says ? 1 : 0), own.right + (is && says ? 1 : 0)};
  }
  return static_cast<double>(right) / static_cast<double>(scores.size());
}

/// A language model gives no scores, and so has no accuracy.
std::optional<Evaluation> evaluate_positions(Runner& runner, const Dataset& data, const ScoreSettings& settings) {
  Evaluation total{0, {}, {}, data.size()};
  const auto add = [&](int64_t first, const Runner::Finished& result) {
    total.loss += result.loss * static_cast<double>(result.counted_labels);
    total.labels += result.counted_labels;
    if (!result.results.contains(kScoresResult)) return;
    const HostTensor& all = result.results.at(kScoresResult);
    const size_t outputs = all.values.size() / all.shape[0];
    for (int64_t i = 0; i < all.shape[0]; ++i) {
      const std::vector<int64_t> best = best_classes(std::span(all.values).subspan(i * outputs, outputs), all.shape);
      total.accuracy = std::inner_product(
          best.begin(), best.end(), data.target(first + i).begin(), total.accuracy.value_or(0), std::plus<>(),
          [](int64_t chosen, float label) { return static_cast<float>(chosen) == label ? 1.0 : 0.0; });
    }
  };
  if (!score(runner, Mode::Evaluation, data, settings, add)) return std::nullopt;
  const auto labels = static_cast<double>(std::max<int64_t>(total.labels, 1));
  total.loss /= labels;
  if (total.accuracy) *total.accuracy /= labels;
  return total;
}

}  // namespace

std::optional<Evaluation> evaluate(Runner& runner, const Dataset& data, const ScoreSettings& settings,
                                   ClassCounts* counts) {
  if (settings.loss.per_position) return evaluate_positions(runner, data, settings);
  ClassCounts own;
  double loss = 0;
  double right = 0;
  double near = 0;
  const auto add = [&](int64_t first, const Runner::Finished& result) {
    const HostTensor& all = result.results.at(kScoresResult);
    loss += result.loss * static_cast<double>(all.shape[0]);
    if (settings.loss.is_regression()) return;
    const size_t outputs = all.values.size() / all.shape[0];
    own.classes.resize(outputs);
    for (int64_t i = 0; i < all.shape[0]; ++i) {
      const std::span scores = std::span(all.values).subspan(i * outputs, outputs);
      if (settings.loss.kind == Loss::Kind::Bce) {
        right += count_answers(scores, data, first + i, own);
        continue;
      }
      const int64_t rank = rank_of(scores, data.label(first + i));
      right += rank < 1 ? 1 : 0;
      near += rank < 5 ? 1 : 0;
      count_choice(scores, data.label(first + i), own);
    }
  };
  if (!score(runner, Mode::Evaluation, data, settings, add)) return std::nullopt;
  const auto samples = static_cast<double>(data.size());
  Evaluation scores{loss / samples, {}, {}, data.size()};
  if (!settings.loss.is_regression()) scores.accuracy = right / samples;
  if (settings.loss.kind == Loss::Kind::CrossEntropy) scores.top5 = near / samples;
  if (counts != nullptr) *counts = std::move(own);
  return scores;
}

std::vector<int64_t> best_classes(std::span<const float> scores, const Shape& batch) {
  const size_t dim = Loss::class_dim(batch.size() - 1);
  const int64_t classes = batch[dim + 1];
  std::vector<int64_t> best(scores.size() / classes);
  for (int64_t i = 0; i < std::ssize(best); ++i) {
    const auto score_of = [&](int64_t k) { return scores[dim == 1 ? i * classes + k : k * std::ssize(best) + i]; };
    for (int64_t k = 1; k < classes; ++k) best[i] = score_of(k) > score_of(best[i]) ? k : best[i];
  }
  return best;
}

}  // namespace soybean
