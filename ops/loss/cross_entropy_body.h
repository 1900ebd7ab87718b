#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"

namespace soybean {

/// A tile of logits x[n, k], the first input of every body here.
struct Logits {
  int64_t rows = 0;
  int64_t classes = 0;
  int64_t first_class = 0;
  /// One over the whole batch's size.
  float weight = 0;

  explicit Logits(const Tile& tile)
      : rows(tile.inputs[0].size(0)),
        classes(tile.inputs[0].size(1)),
        first_class(tile.inputs[0][1].begin),
        weight(1 / static_cast<float>(tile.input_shapes[0][0])) {}

  /// The label's column, which may lie outside the tile.
  SOYBEAN_PORTABLE int64_t column(int32_t label) const { return label - first_class; }
  SOYBEAN_PORTABLE bool holds(int64_t column) const { return column >= 0 && column < classes; }
};

/// x[n, classes] -> lse[n, parts], where a part has every `parts`-th class.
struct LogSumExpBody {
  int64_t classes = 0;
  int64_t parts = 1;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const float* x = t.inputs[0] + i / parts * classes;
    float most = x[i % parts];
    for (int64_t k = i % parts; k < classes; k += parts) most = x[k] > most ? x[k] : most;
    float sum = 0;
    for (int64_t k = i % parts; k < classes; k += parts) sum += expf(x[k] - most);
    t.outputs[0][i] = most + logf(sum);
  }
};

/// x, lse, label -> each sample's share of the loss
struct SampleLossBody : Logits {
  SOYBEAN_PORTABLE void operator()(int64_t n, const Operands& t) const {
    const int64_t k = column(t.input<int32_t>(2)[n]);
    t.outputs[0][n] = holds(k) ? (t.inputs[1][n] - t.inputs[0][n * classes + k]) * weight : 0;
  }
};

/// x, lse, label, dy -> dx
struct CrossEntropyGradientBody : Logits {
  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const int64_t n = i / classes;
    const float truth = i - n * classes == column(t.input<int32_t>(2)[n]) ? 1 : 0;
    t.outputs[0][i] = (expf(t.inputs[0][i] - t.inputs[1][n]) - truth) * weight * t.inputs[3][0];
  }
};

/// x, label -> score
struct LabelScoreBody : Logits {
  SOYBEAN_PORTABLE void operator()(int64_t n, const Operands& t) const {
    const int64_t k = column(t.input<int32_t>(1)[n]);
    t.outputs[0][n] = holds(k) ? t.inputs[0][n * classes + k] : 0;
  }
};

/// x, score, label -> rank
struct LabelRankBody : Logits {
  SOYBEAN_PORTABLE void operator()(int64_t n, const Operands& t) const {
    const float score = t.inputs[1][n];
    const int64_t label = column(t.input<int32_t>(2)[n]);
    int64_t ahead = 0;
    for (int64_t k = 0; k < classes; ++k) {
      // Written so that NaN counts against the label.
      const float x = t.inputs[0][n * classes + k];
      ahead += (k < label ? x < score : x <= score) ? 0 : 1;
    }
    t.outputs[0][n] = static_cast<float>(ahead);
  }
};

SOYBEAN_LAUNCHABLE(LogSumExpBody);
SOYBEAN_LAUNCHABLE(SampleLossBody);
SOYBEAN_LAUNCHABLE(CrossEntropyGradientBody);
SOYBEAN_LAUNCHABLE(LabelScoreBody);
SOYBEAN_LAUNCHABLE(LabelRankBody);

}  // namespace soybean
