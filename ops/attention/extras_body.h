// What attention does beyond a masked softmax: a soft cap or a bias on the scores, and sinks.

#pragma once

#include "ops/activation/activation_body.h"
#include "ops/attention/attention_body.h"

namespace soybean {

/// The base of the bodies that find a block's rows in the tile's bias [n, heads, t, s].
struct BiasRows {
  static constexpr bool kOneByOne = true;
  ScoreRows rows;
  float scale = 1;
  int64_t start = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    start = rows.lse_of(rows.query_of(row)) * rows.keys + rows.first_key;
  }
  SOYBEAN_PORTABLE bool has(int64_t column) const { return rows.first_key + column < rows.keys; }
};

/// products, bias -> the scores
struct BiasedScores : BiasRows {
  static constexpr bool kFloat32 = true;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::all(has(at.column) ? scale * at.element(0, at.offset) + at.element(1, start + at.column) : 0);
  }
};

/// The products' gradient -> the bias's, in float32
struct BiasGradient : BiasRows {
  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    if (has(at.column)) at.operands.outputs[0][start + at.column] = at.element(0, at.offset) / scale;
  }
};

/// scores, a number for each query of the tile -> the scores less that
struct ShiftedScores {
  static constexpr bool kFloat32 = true;
  ScoreRows rows;
  float shift = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    shift = operands.inputs[1][rows.lse_of(rows.query_of(row))];
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float score) { return score - shift; }, at.load(0));
  }
};

/// products -> the scores
struct CappedScores {
  static constexpr bool kFloat32 = true;
  float cap = 1;
  float scale_by_cap = 1;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float product) { return cap * Tanh().value(product * scale_by_cap); }, at.load(0));
  }
};

/// The base of the bodies whose inputs are o[n, t, (heads, d)], lse and the sinks.
struct SinkRows {
  static constexpr bool kOneByOne = true;
  int64_t queries = 0;
  int64_t heads = 0;
  int64_t width = 0;

  /// For one head of one token: its lse, less its sink.
  SOYBEAN_PORTABLE float lead(const Operands& operands, int64_t token, int64_t head) const {
    return operands.inputs[1][(token / queries * heads + head) * queries + token % queries] - operands.inputs[2][head];
  }
};

/// -> o, less the sink's share. There is a row for each head of each token.
struct SunkOutputs : SinkRows {
  float share = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    share = logistic(lead(operands, row / heads, row % heads));
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::all(share * at.element(0, at.offset));
  }
};

/// -> lse, with the sink among its terms. There is a row for each head of each sample.
struct SunkSums : SinkRows {
  static constexpr bool kFloat32 = true;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const ExponentialSum keys{at.element(1, at.offset), 1};
    return At::all((keys + ExponentialSum{at.element(2, at.row % heads), 1}).logarithm());
  }
};

/// ..., do -> the sinks' gradient. There is a row for each token, and a column for each head.
struct SinkGradient : SinkRows {
  static constexpr int kSums = 1;

  template <typename At>
  SOYBEAN_PORTABLE std::array<typename At::Values, 1> operator()(const At& at) const {
    float product = 0;
    for (int64_t i = at.offset * width; i < (at.offset + 1) * width; ++i)
      product += at.element(0, i) * at.element(3, i);
    return {At::all(-exponential(-lead(at.operands, at.row, at.column)) * product)};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, std::array<double, 1> sums) const {
    at.store_float(0, {static_cast<float>(sums[0])});
  }
};

SOYBEAN_ELEMENTWISE(BiasedScores);
SOYBEAN_ELEMENTWISE(BiasGradient);
SOYBEAN_ELEMENTWISE(ShiftedScores);
SOYBEAN_ELEMENTWISE(CappedScores);
SOYBEAN_ELEMENTWISE(SunkOutputs);
SOYBEAN_ELEMENTWISE(SunkSums);
SOYBEAN_COLUMN_SUMS(SinkGradient);

}  // namespace soybean
