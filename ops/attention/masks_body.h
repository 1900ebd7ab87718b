// What cuDNN's attention is given for padding, segments and dropout.

#pragma once

#include "ops/attention/attention_body.h"

namespace soybean {

/// What is added to the score of a key that is not seen. Minus infinity would make NaN of a query that sees none, and
/// so might a much larger number, by the rounding of its product with log2(e).
inline constexpr float kHiddenScore = -0x1p22F;

/// mask, segments -> a bias for the scores of one head
struct ScoreBias {
  ScoreRows rows;
  NearKeys near = {};
  int32_t segment = 0;
  int64_t first_key = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    const Query query = rows.query_of(row);
    near = NearKeys::of(rows, query);
    first_key = query.sample * rows.keys;
    segment = KeyLabel::at(nullptr, operands.inputs[1], first_key + query.position);
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::by_lane([&](int lane) {
      const auto key = static_cast<int32_t>(at.column) + lane;
      const bool is_seen = key < rows.keys && near.has(key) &&
                           KeyLabel::at(at.operands.inputs[0], at.operands.inputs[1], first_key + key) == segment;
      return is_seen ? 0 : kHiddenScore;
    });
  }
};

/// -> 1 for each weight that dropout keeps, and 0 for the others. Nothing is drawn for keys that are far off.
struct KeptWeights {
  ScoreRows rows;
  WeightDraws draws;
  NearKeys near = {};

  SOYBEAN_PORTABLE void prepare(const PassState& pass) { draws.prepare(pass); }

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    const Query query = rows.query_of(row);
    near = NearKeys::of(rows, query);
    draws.begin_query(rows, query);
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    if (at.column > near.last || at.column + At::kWidth <= near.first) return At::all(0);
    return At::by_lane([&](int lane) { return draws.keeps(at.column + lane); });
  }
};

/// -> o, lse. Under a bias, a query that should see no key has seen them all. This makes its results zeros. Its rows
/// are those of lse, and it has one column.
struct BlindQueries {
  static constexpr bool kOneByOne = true;
  ScoreRows rows;
  int64_t width = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    using T = typename At::Element;
    float& lse = at.operands.outputs[1][at.row];
    if (!(lse < kHiddenScore / 2 && lse > -INFINITY)) return;
    lse = 0;
    const Query query = rows.query_of(at.row);
    const int64_t token = query.sample * rows.tile_queries + query.position - rows.tile_start;
    T* o = at.operands.template output<T>(0) + (token * rows.tile_heads + query.head) * width;
    for (int64_t i = 0; i < width; ++i) o[i] = T(0.0F);
  }
};

SOYBEAN_ELEMENTWISE(ScoreBias);
SOYBEAN_ELEMENTWISE(KeptWeights);
SOYBEAN_ELEMENTWISE(BlindQueries);

}  // namespace soybean
