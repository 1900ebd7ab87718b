#pragma once

#include <memory>
#include <vector>

#include "engine/graph/op.h"

namespace soybean {

/// What the runs on one device know of an op whose choices rounding can flip, such as a ReLU.
struct AdoptedChoices {
  enum class Task {
    Adopt,
    Remember,  ///< Also keep the op's input.
    Measure,   ///< First widen the margin by how far the input is from the one that was kept.
  };

  /// The op's outputs in the tested run.
  std::vector<std::vector<float>> tested;
  /// Within which a choice is adopted: over the input's RMS, and at least what was measured.
  double margin = 0;
  double measured_margin = 0;
  Task task = Task::Adopt;
  std::vector<float> remembered = {};
};

/// `op` for one CPU worker in float32, making the tested run's choices wherever its own were close.
std::shared_ptr<const Op> adopting(std::shared_ptr<const Op> op, std::shared_ptr<AdoptedChoices> choices);

}  // namespace soybean
