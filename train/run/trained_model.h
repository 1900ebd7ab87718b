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
  /// Plans and loads it for one pass over `data`, with `mode`'s results.
  Session load(const Devices& devices, const PlanSettings& settings, const Dataset& data, Mode mode) const;

  Model model;
  /// For evaluation.
  Network network;
  StartingWeights weights;
  /// Empty if the weights have no names.
  std::vector<std::string> classes;
};

}  // namespace soybean
