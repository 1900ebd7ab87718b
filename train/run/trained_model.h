#pragma once

#include <string>
#include <vector>

#include "train/run/choose_data.h"
#include "train/run/choose_model.h"
#include "train/run/loop.h"
#include "train/session.h"

namespace soybean {

/// A model with its --weights, or an ONNX file with its own, and as many classes as they have. Throws InputError.
struct TrainedModel {
  TrainedModel(ModelChoice choice, Job& job);

  DataRequest data_request(const DataChoice& choice, const Devices& devices) const;
  /// Plans and loads the model for one pass over `data`, with `mode`'s results.
  Session load(const Devices& devices, const PlanSettings& settings, const Dataset& data, Mode mode) const;

  Model model;
  /// The network for evaluation.
  Network network;
  StartingWeights weights;
  /// The classes' names; empty if the weights have none.
  std::vector<std::string> classes;
};

}  // namespace soybean
