#pragma once

#include "engine/core/random.h"
#include "engine/device/cuda/launch.h"
#include "ops/kernels/exponential.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// A query of one head. Its sample and head count from the tile's first, and its position from the start of the row.
struct Query {
  int64_t sample = 0;
  int64_t head = 0;
  int64_t position = 0;
};

/// The rows of a block of scores, which are [samples, heads, queries]. Its columns are the keys from `first_key` on,
/// and may go on past the last.
struct ScoreRows {
  Divisor queries;
  Divisor heads;
  Query first;
  int32_t first_key = 0;
  /// How many positions before and after its own a query may see.
  int32_t behind = 0;
  int32_t ahead = 0;
  int64_t keys = 0;
  int64_t tile_heads = 0;
  int64_t tile_queries = 0;
  /// The position of the tile's first query.
  int64_t tile_start = 0;

  SOYBEAN_PORTABLE Query query_of(uint32_t row) const {
    const uint32_t query = queries.divide(row);
    const uint32_t head = heads.divide(row);
    return {first.sample + row, first.head + head, first.position + query};
  }

  SOYBEAN_PORTABLE int64_t lse_of(Query query) const {
    return (query.sample * tile_heads + query.head) * tile_queries + query.position - tile_start;
  }
};

/// The columns that are near enough to a query.
struct NearKeys {
  int32_t first = 0;
  int32_t last = 0;

  SOYBEAN_PORTABLE static NearKeys of(const ScoreRows& rows, Query query) {
    const auto own = static_cast<int32_t>(query.position) - rows.first_key;
    return {own - rows.behind, own + rows.ahead};
  }
  SOYBEAN_PORTABLE bool has(int32_t column) const { return column >= first && column <= last; }
};

/// A query sees the keys whose label is its own segment, which is 0 where there are none.
struct KeyLabel {
  static constexpr int32_t kHidden = INT32_MIN;

  /// `mask` and `segments` are int32, and either may be null.
  SOYBEAN_PORTABLE static int32_t at(const float* mask, const float* segments, int64_t place) {
    if (mask != nullptr && reinterpret_cast<const int32_t*>(mask)[place] == 0) return kHidden;
    return segments != nullptr ? reinterpret_cast<const int32_t*>(segments)[place] : 0;
  }
};

/// mask, segments -> the label of each key of each sample, with hidden ones in any further columns
struct KeyLabels {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  int64_t keys = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    t.output<int32_t>(0)[at.offset] =
        at.column < keys ? KeyLabel::at(t.inputs[0], t.inputs[1], at.row * keys + at.column) : KeyLabel::kHidden;
  }
};

/// The base of the bodies whose first inputs are float32 scores, the tile's key labels, and its segments or null.
struct ScoreBlock {
  ScoreRows rows;
  float scale = 1;
  /// The distance from one sample's labels to the next one's.
  int64_t label_step = 0;
  /// A score's slope in its product is slope * (1 - (score * inverse_cap)²).
  float slope = 1;
  float inverse_cap = 0;

  NearKeys near = {};
  int32_t segment = 0;
  int64_t first_label = 0;

  SOYBEAN_PORTABLE void begin_query(Query query, const Operands& operands) {
    near = NearKeys::of(rows, query);
    segment = KeyLabel::at(nullptr, operands.inputs[2], query.sample * rows.keys + query.position);
    first_label = query.sample * label_step + rows.first_key;
  }

  /// The scaled scores, with minus infinity for keys that are not seen.
  template <typename At>
  SOYBEAN_PORTABLE typename At::Values scores(const At& at) const {
    const typename At::Values raw = at.load_float(0);
    return At::by_lane([&](int lane) {
      const bool is_other = at.operands.template input<int32_t>(1)[first_label + at.column + lane] != segment;
      return is_other || !near.has(static_cast<int32_t>(at.column) + lane) ? -INFINITY : raw[lane] * scale;
    });
  }
};

/// scores, labels, segments -> the tile's lse
struct ScoreSums : ScoreBlock {
  static constexpr bool kFloat32 = true;
  using Sum = ExponentialSum;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) { begin_query(rows.query_of(row), operands); }

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    return Sum::of(scores(at));
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.operands.outputs[0][rows.lse_of(rows.query_of(at.row))] = sum.most == -INFINITY ? 0 : sum.logarithm();
  }
};

/// Which weights are dropped, by their places in the whole [n, heads, t, s].
struct WeightDraws {
  float p = 0;
  float scale = 1;
  uint64_t key = 0;
  /// The place of the tile's first sample and head.
  int64_t first = 0;
  int64_t sample_step = 0;
  int64_t head_step = 0;

  Random random{0};
  int64_t row_start = 0;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    random = Random(pass.step.seed).fork(key).fork(pass.step.step);
    first += pass.first_sample * sample_step;
  }

  SOYBEAN_PORTABLE void begin_query(const ScoreRows& rows, Query query) {
    row_start =
        first + query.sample * sample_step + query.head * head_step + query.position * rows.keys + rows.first_key;
  }

  /// 1 or 0.
  SOYBEAN_PORTABLE float keeps(int64_t column) const {
    return static_cast<float>(random.uniform(row_start + column) >= p);
  }
};

/// scores, labels, segments, lse -> the weights. As a gradient, it also takes the weights' gradient and each row's
/// o · do, and gives the scores' gradient too. Only the outputs have the tile's type.
template <bool Drops, bool IsGradient>
struct ScoreWeights : ScoreBlock {
  WeightDraws draws;
  float lse = 0;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    if constexpr (Drops) draws.prepare(pass);
  }

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    const Query query = rows.query_of(row);
    begin_query(query, operands);
    draws.begin_query(rows, query);
    lse = operands.inputs[3][rows.lse_of(query)];
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const typename At::Values seen = scores(at);
    const typename At::Values weights = each([&](float score) { return exponential(score - lse); }, seen);
    const typename At::Values kept =
        At::by_lane([&](int lane) { return Drops ? draws.scale * draws.keeps(at.column + lane) : 1; });
    if constexpr (IsGradient) {
      const float mean = at.operands.inputs[5][at.row];
      const auto gradient = [&](float score, float weight, float keep, float dy) {
        const float room = 1 - score * inverse_cap * score * inverse_cap;
        return weight * (dy * keep - mean) * slope * (room > 0 ? room : 0);
      };
      at.store(1, each(gradient, seen, weights, kept, at.load_float(4)));
    }
    return each([](float weight, float keep) { return weight * keep; }, weights, kept);
  }
};

/// The tile's o and do -> o · do for each row of a block, whose columns are the elements of a head.
struct OutputDots : RowTotal {
  ScoreRows rows;
  int64_t width = 0;
  int64_t start = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    const Query query = rows.query_of(row);
    const int64_t token = query.sample * rows.tile_queries + query.position - rows.tile_start;
    start = (token * rows.tile_heads + query.head) * width;
  }

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    return lane_sum(
        each([](float o, float dy) { return o * dy; }, at.load(0, start + at.column), at.load(1, start + at.column)));
  }
};

SOYBEAN_ELEMENTWISE(KeyLabels);
SOYBEAN_ROW_REDUCTION(ScoreSums);
SOYBEAN_ELEMENTWISE(ScoreWeights<false, false>);
SOYBEAN_ELEMENTWISE(ScoreWeights<true, false>);
SOYBEAN_ELEMENTWISE(ScoreWeights<false, true>);
SOYBEAN_ELEMENTWISE(ScoreWeights<true, true>);
SOYBEAN_ROW_REDUCTION(OutputDots);

}  // namespace soybean
