#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>

#include "engine/core/portable.h"

namespace soybean {

/// A simple element-wise op on a value v, which the kernel that computes v can do before it stores it.
struct ChainStep {
  enum class Kind : uint8_t {
    Bias,      ///< v + operand[channel], where the operand is float32 and the tile channels-last
    Add,       ///< v + operand
    Multiply,  ///< v * operand
    Clip,      ///< min(max(v, least), most); NaN stays NaN
    Mask,      ///< v where least < operand < most, and otherwise 0: the gradient of a clip
  };

  Kind kind = Kind::Clip;
  float least = 0;
  float most = INFINITY;

  SOYBEAN_PORTABLE bool has_operand() const { return kind != Kind::Clip; }
  /// Whether the bounds are those of a ReLU.
  bool is_relu() const { return least == 0 && most == INFINITY; }

  SOYBEAN_PORTABLE float apply(float v, float operand) const {
    if (kind == Kind::Clip) return v < least ? least : v > most ? most : v;
    // An infinite operand is not at a bound that is infinite too.
    if (kind == Kind::Mask) return operand > least && (operand < most || most == INFINITY) ? v : 0;
    return kind == Kind::Multiply ? v * operand : v + operand;
  }
};

/// Steps that follow a kernel. Their operands are its inputs from `first_operand` on, in order.
struct Chain {
  static constexpr int kMostSteps = 4;

  std::array<ChainStep, kMostSteps> steps{};
  int length = 0;
  int first_operand = 0;

  bool empty() const { return length == 0; }
  bool has(ChainStep::Kind kind) const {
    return std::any_of(steps.begin(), steps.begin() + length, [&](const ChainStep& step) { return step.kind == kind; });
  }
  bool starts_with(ChainStep::Kind kind) const { return !empty() && steps[0].kind == kind; }
  /// Whether the first step is a clip or a mask with a ReLU's bounds.
  bool starts_with_relu(ChainStep::Kind kind) const { return starts_with(kind) && steps[0].is_relu(); }

  Chain then(ChainStep step) const {
    Chain longer = *this;
    longer.steps.at(longer.length++) = step;
    return longer;
  }
  Chain without_first() const {
    Chain rest{{}, length - 1, first_operand + (steps[0].has_operand() ? 1 : 0)};
    std::copy_n(steps.begin() + 1, rest.length, rest.steps.begin());
    return rest;
  }
};

/// A second base class for an op that may be a ChainStep.
class StepOp {
 public:
  virtual ~StepOp() = default;
  /// The op as a step on its input number `input`, with its other input as the operand.
  virtual std::optional<ChainStep> step(size_t input) const = 0;
};

}  // namespace soybean
