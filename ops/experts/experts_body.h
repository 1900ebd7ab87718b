#pragma once

#include "ops/activation/activation_body.h"
#include "ops/experts/experts.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// A *slot* is one choice of one token. Those of the tile's experts are sorted by expert, and are then *rows*.
struct Routes {
  /// For each row its slot and its expert, and for each slot its row or -1.
  const int32_t* slots = nullptr;
  const int32_t* experts = nullptr;
  const int32_t* rows = nullptr;
  /// Each expert's first row, and then the end of the last one's.
  const int32_t* starts = nullptr;
  int64_t choices = 1;
};

/// tokens -> rows
struct RowsOfTokens {
  Routes routes;
  int64_t width = 0;
  int64_t start = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { start = routes.slots[row] / routes.choices * width; }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return at.load(0, start + at.column);
  }
};

/// rows -> for each token, the sum of its own
struct TokensOfRows {
  Routes routes;
  int64_t width = 0;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    typename At::Values sum = At::all(0);
    for (int64_t slot = at.row * routes.choices; slot < (at.row + 1) * routes.choices; ++slot) {
      if (routes.rows[slot] >= 0)
        sum = each([](float a, float b) { return a + b; }, sum, at.load(0, routes.rows[slot] * width + at.column));
    }
    return sum;
  }
};

/// The first product, bias -> the first product with each row's expert's bias. It may start at a later row.
struct ExpertBias {
  const int32_t* experts = nullptr;
  int64_t width = 0;
  int64_t start = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { start = experts[row] * width; }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float z, float bias) { return z + bias; }, at.load(0), at.load_float(1, start + at.column));
  }
};

/// The first product's gradient -> the bias's, in float32. There is a row for each expert.
struct ExpertBiasGradient {
  Routes routes;
  int64_t width = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    typename At::Values sum = At::all(0);
    for (int64_t row = routes.starts[at.row]; row < routes.starts[at.row + 1]; ++row)
      sum = each([](float a, float b) { return a + b; }, sum, at.load(0, row * width + at.column));
    at.store_float(0, sum);
  }
};

/// The base of the bodies whose columns are hidden units, and whose first inputs are the first product and the gates.
/// A unit's pair is `Step` elements from the next one's.
template <int Step>
struct HiddenUnits {
  static constexpr bool kOneByOne = true;
  using Activation = ops::ExpertsSettings::Activation;

  Routes routes;
  ops::ExpertsSettings settings;
  /// The length of a row of the product, and the distance within a pair, which is 0 where there are none.
  int64_t width = 0;
  int64_t apart = 0;
  int64_t start = 0;
  float gate = 0;

  struct Unit {
    float value;
    float first_slope;
    float second_slope;
  };

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    start = row * width;
    gate = operands.inputs[1][routes.slots[row]];
  }

  template <typename At>
  SOYBEAN_PORTABLE Unit unit(const At& at) const {
    const float first = at.element(0, start + Step * at.column);
    const float second = at.element(0, start + Step * at.column + apart);
    const float limit = settings.limit;
    const float g = first > limit ? limit : first;
    const float u = apart == 0 ? 1 : (second > limit ? limit : second < -limit ? -limit : second) + settings.shift;
    const SelfGate self{settings.a, settings.b};
    const float above = g < 0 ? 0 : g;
    const auto chosen = [kind = settings.activation](float of_self, float of_gelu, float of_relu, float of_square) {
      return kind == Activation::SelfGate ? of_self
             : kind == Activation::Gelu   ? of_gelu
             : kind == Activation::Relu   ? of_relu
                                          : of_square;
    };
    const float value = chosen(self.value(g), Gelu().value(g), above, above * above);
    const float slope = chosen(self.slope(g), Gelu().slope(g), g > 0 ? 1.0F : 0.0F, 2 * above);
    return {value * u, first > limit ? 0 : slope * u, fabsf(second) > limit ? 0 : value};
  }
};

/// -> the units, times their row's gate
template <int Step>
struct GatedUnits : HiddenUnits<Step> {
  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::all(this->gate * this->unit(at).value);
  }
};

/// ..., the gradient of those -> the gates' gradient, by slot
template <int Step>
struct GateGradients : HiddenUnits<Step> {
  using Sum = float;

  template <typename At>
  SOYBEAN_PORTABLE float operator()(const At& at) const {
    return this->unit(at).value * at.element(2, at.offset);
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, float sum) const {
    at.operands.outputs[0][this->routes.slots[at.row]] = sum;
  }
};

/// ..., the gradient of those -> the gated units, and the first product's gradient. Each may take its input's place.
template <int Step>
struct UnitGradients : HiddenUnits<Step> {
  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    using T = typename At::Element;
    const auto unit = this->unit(at);
    const float dy = this->gate * at.element(2, at.offset);
    T* pair = at.operands.template output<T>(1) + this->start + Step * at.column;
    // Without pairs, the second store replaces the first.
    pair[this->apart] = T(dy * unit.second_slope);
    pair[0] = T(dy * unit.first_slope);
    return At::all(this->gate * unit.value);
  }
};

SOYBEAN_ELEMENTWISE(RowsOfTokens);
SOYBEAN_ELEMENTWISE(TokensOfRows);
SOYBEAN_ELEMENTWISE(ExpertBias);
SOYBEAN_ELEMENTWISE(ExpertBiasGradient);
SOYBEAN_ELEMENTWISE(GatedUnits<1>);
SOYBEAN_ELEMENTWISE(GatedUnits<2>);
SOYBEAN_ROW_REDUCTION(GateGradients<1>);
SOYBEAN_ROW_REDUCTION(GateGradients<2>);
SOYBEAN_ELEMENTWISE(UnitGradients<1>);
SOYBEAN_ELEMENTWISE(UnitGradients<2>);

}  // namespace soybean
