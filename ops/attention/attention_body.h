#pragma once

#include "engine/core/random.h"
#include "engine/device/cuda/launch.h"
#include "ops/kernels/exponential.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// The scores of some queries of one sample, for one head of each of some groups. A row is a query of a head, and the
/// columns are the keys. Every body here takes those first, then the sample's mask, and then its lse.
struct ScoreBlock {
  static constexpr bool kFloat32 = true;
  Divisor queries;
  /// The last key that the first query sees.
  int32_t last_key = 0;
  bool causal = false;
  float scale = 1;
  /// The distance from one head's lse to the next one's.
  int64_t lse_step = 0;

  SOYBEAN_PORTABLE int32_t last_key_of(uint32_t row) const {
    return last_key + (causal ? static_cast<int32_t>(queries.divide(row)) : 0);
  }

  SOYBEAN_PORTABLE int64_t lse_of(uint32_t row) const {
    const uint32_t query = queries.divide(row);
    return row * lse_step + query;
  }

  /// The scaled scores, with minus infinity for keys that are not seen.
  template <typename At>
  SOYBEAN_PORTABLE typename At::Values scores(const At& at, int32_t last) const {
    const typename At::Values raw = at.load(0);
    return At::by_lane([&](int lane) {
      const bool is_masked = at.operands.template input<int32_t>(1)[at.column + lane] == 0;
      return is_masked || static_cast<int32_t>(at.column) + lane > last ? -INFINITY : raw[lane] * scale;
    });
  }
};

/// scores, mask -> lse. A query that sees nothing gets infinity, which makes all its weights zero.
struct ScoreSums : ScoreBlock {
  using Sum = ExponentialSum;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    return Sum::of(scores(at, last_key_of(at.row)));
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.operands.outputs[0][lse_of(at.row)] = sum.most == -INFINITY ? INFINITY : sum.logarithm();
  }
};

/// Which weights are dropped, by their positions in the whole [n, heads, t, s].
struct WeightDraws {
  float p = 0;
  float scale = 1;
  uint64_t key = 0;
  int64_t first = 0;
  int64_t sample_step = 0;
  int64_t head_step = 0;
  int64_t query_step = 0;
};

/// scores, mask, lse -> the weights. As a gradient, it also takes the weights' gradient and each query's o · do, and
/// gives the scores' gradient too.
template <bool Drops, bool IsGradient>
struct ScoreWeights : ScoreBlock {
  WeightDraws draws;
  Random random{0};
  int32_t last = 0;
  float lse = 0;
  int64_t first_draw = 0;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    random = Random(pass.step.seed).fork(draws.key).fork(pass.step.step);
    draws.first += pass.first_sample * draws.sample_step;
  }

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    last = last_key_of(row);
    lse = operands.inputs[2][lse_of(row)];
    const uint32_t query = queries.divide(row);
    first_draw = draws.first + row * draws.head_step + query * draws.query_step;
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const typename At::Values weights = each([&](float score) { return exponential(score - lse); }, scores(at, last));
    const typename At::Values kept = At::by_lane([&](int lane) {
      return Drops ? draws.scale * static_cast<float>(random.uniform(first_draw + at.column + lane) >= draws.p) : 1;
    });
    if constexpr (IsGradient) {
      const float mean = at.operands.inputs[4][at.row];
      at.store(1, each([&](float weight, float keep, float dy) { return weight * (dy * keep - mean) * scale; }, weights,
                       kept, at.load(3)));
    }
    return each([](float weight, float keep) { return weight * keep; }, weights, kept);
  }
};

/// o, do -> o · do for each row of a block.
struct OutputDots : RowTotal {
  static constexpr bool kFloat32 = true;
  Divisor queries;
  int64_t head_step = 0;
  int64_t query_step = 0;

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    uint32_t head = at.row;
    const uint32_t query = queries.divide(head);
    const int64_t place = head * head_step + query * query_step + at.column;
    return lane_sum(each([](float o, float dy) { return o * dy; }, at.load(0, place), at.load(1, place)));
  }
};

SOYBEAN_ROW_REDUCTION(ScoreSums);
SOYBEAN_ELEMENTWISE(ScoreWeights<false, false>);
SOYBEAN_ELEMENTWISE(ScoreWeights<true, false>);
SOYBEAN_ELEMENTWISE(ScoreWeights<false, true>);
SOYBEAN_ELEMENTWISE(ScoreWeights<true, true>);
SOYBEAN_ROW_REDUCTION(OutputDots);

}  // namespace soybean
