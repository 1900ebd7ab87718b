#pragma once

#include <string>
#include <vector>

#include "apps/device_choice.h"
#include "apps/runner.h"
#include "models/weights.h"

namespace soybean {

/// MODEL with its --weights, or an ONNX file with its own, and as many classes as they have. Throws InputError.
struct TrainedModel {
  explicit TrainedModel(const Options& options);

  /// Plans and loads it for one pass over `data`, with `mode`'s results.
  Runner load(const Options& options, const DeviceChoice& devices, const Dataset& data, Mode mode) const;

  Model model;
  /// For evaluation.
  Network network;
  StartingWeights weights;
  /// Empty if the weights have no names.
  std::vector<std::string> classes;
};

}  // namespace soybean
