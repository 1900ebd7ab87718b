#pragma once

#include <array>
#include <cmath>

#include "engine/core/box_op.h"
#include "engine/device/body.h"
#include "engine/device/cuda/launch.h"
#include "ops/kernels/permute_body.h"

namespace soybean {

/// A function of up to three elements, a, b and c.
struct Formula {
  enum class Kind : uint8_t {
    Scale,  ///< number * a
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Minimum,
    Maximum,
    Equal,
    Less,
    LessEqual,
    Where,   ///< a ? b : c
    Unless,  ///< b ? 0 : a
    If,      ///< b ? a : 0
    // These are a times the slope of a function of b and c.
    ByDivisor,
    ByBase,
    ByExponent,
    ByLesser,  ///< Of the minimum, by b. A tie gives each a half.
  };

  Kind kind = Kind::Scale;
  float number = 1;

  SOYBEAN_PORTABLE float operator()(float a, float b, float c) const {
    switch (kind) {
      case Kind::Scale:
        return number * a;
      case Kind::Add:
        return a + b;
      case Kind::Subtract:
        return a - b;
      case Kind::Multiply:
        return a * b;
      case Kind::Divide:
        return a / b;
      case Kind::Power:
        return b == 2 ? a * a : powf(a, b);
      case Kind::Minimum:
        return -larger(-a, -b);
      case Kind::Maximum:
        return larger(a, b);
      case Kind::Equal:
        return static_cast<float>(a == b);
      case Kind::Less:
        return static_cast<float>(a < b);
      case Kind::LessEqual:
        return static_cast<float>(a <= b);
      case Kind::Where:
        return a != 0 ? b : c;
      case Kind::Unless:
        return b != 0 ? 0 : a;
      case Kind::If:
        return b != 0 ? a : 0;
      default:
        return a * slope(b, c);
    }
  }

  SOYBEAN_PORTABLE float slope(float b, float c) const {
    if (kind == Kind::ByDivisor) return -b / c / c;
    if (kind == Kind::ByBase) return c == 0 ? 0 : c * powf(b, c - 1);
    if (kind == Kind::ByExponent) return b == 0 && c >= 0 ? 0 : powf(b, c) * logf(b);
    return b == c ? 0.5F : static_cast<float>(b < c);
  }
};

/// For the formulas that are worth a loop with no branch.
template <Formula::Kind Kind>
struct FixedFormula {
  float number = 1;
  SOYBEAN_PORTABLE float operator()(float a, float b, float c) const { return Formula{Kind, number}(a, b, c); }
};

/// An input of a map, whose elements may lie in any order, or be repeated.
struct MappedInput {
  RowOffsets offsets{{}, {}};
  int input = 0;
  bool is_float32 = false;
  int64_t start = 0;

  template <typename At>
  SOYBEAN_PORTABLE typename At::Values load(const At& at) const {
    const bool wide = std::is_same_v<typename At::Element, float> || is_float32;
    const int64_t stride = offsets.column_stride();
    if (At::kWidth > 1 && stride == 1)
      return wide ? at.load_float(input, start + at.column) : at.load(input, start + at.column);
    return At::by_lane([&](int lane) {
      const int64_t place = start + (at.column + lane) * stride;
      return wide ? at.operands.inputs[input][place] : at.element(input, place);
    });
  }
};

/// Up to N inputs -> y
template <typename Function, int N>
struct MapBody {
  Function function;
  std::array<MappedInput, N> inputs;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    SOYBEAN_UNROLL
    for (int i = 0; i < N; ++i) inputs[i].start = inputs[i].offsets.start_of(row);
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each(function, inputs[0].load(at), inputs[1 % N].load(at), inputs[2 % N].load(at));
  }
};

/// x -> y, with a row for each element of y. `rows` and `columns` give offsets in x; their own columns are single.
struct StridedReduction {
  static constexpr bool kOneByOne = true;

  struct Sum {
    double total = 0;
    float most = -INFINITY;
    SOYBEAN_PORTABLE Sum operator+(Sum other) const { return {total + other.total, larger(most, other.most)}; }
  };

  RowOffsets rows;
  RowOffsets columns;
  bool takes_largest = false;
  double weight = 1;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const float x = at.element(0, rows.start_of(at.row) + columns.start_of(static_cast<uint32_t>(at.column)));
    return {x, x};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.store_float(0, {takes_largest ? sum.most : static_cast<float>(sum.total * weight)});
  }
};

SOYBEAN_ELEMENTWISE(MapBody<FixedFormula<Formula::Kind::Scale>, 1>);
SOYBEAN_ELEMENTWISE(MapBody<FixedFormula<Formula::Kind::Add>, 2>);
SOYBEAN_ELEMENTWISE(MapBody<FixedFormula<Formula::Kind::Multiply>, 2>);
SOYBEAN_ELEMENTWISE(MapBody<Formula, 3>);
SOYBEAN_ROW_REDUCTION(StridedReduction);

}  // namespace soybean
