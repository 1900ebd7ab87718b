#pragma once

#include <set>

#include "train/runner.h"

namespace soybean {

/// What a training step would do to some parameters. Every rank has all of it.
struct Rehearsal {
  StepOutput output;
  /// By parameter, before any clipping.
  NamedTensors gradients;
  /// The new values of the parameters, statistics and optimizer states that it changes.
  NamedTensors changed;
};

/// Runs a prepared step of training, whose `feed` brings the optimizer's numbers, and puts back all that it changed.
///
/// The gradients too come from the very programs that train, fused as they are: the step runs once more, with numbers
/// that make each update give its gradient away. Only the leading rank keeps the earlier values, and none that are all
/// zero. The result has all statistics, and of the rest only what belongs to the `checked` parameters.
Rehearsal rehearse(Runner& runner, StepKind kind, const StepState& state, const Feed& feed,
                   const std::set<std::string>& checked);

}  // namespace soybean
