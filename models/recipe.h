#pragma once

#include <string>
#include <variant>
#include <vector>

#include <optional>
#include "ops/optimizer/optimizer.h"

#include "engine/core/element_type.h"

namespace soybean {

/// Settings of the optimizer for some of the parameters, as in one of PyTorch's parameter groups.
struct OptimizerGroup {
  /// Shell patterns of parameters, or of their layers.
  std::vector<std::string> match;
  /// In place of the optimizer's.
  std::optional<double> weight_decay = {};
  double lr_scale = 1;
};

/// How a step trains a model.
struct Recipe {
  /// The samples for each update, over all devices and micro-batches.
  int64_t batch = 32;
  /// The batch runs in this many parts, one after another, and their gradients are summed, each counting by its
  /// samples. Their sizes differ by at most one, the larger first. Batch norm takes each part's own statistics.
  int64_t microbatches = 1;
  /// Where the norm of all gradients together is over this, they are scaled down to it. 0 sets no limit.
  double clip_norm = 0;
  std::variant<Sgd, AdamW, Adam> optimizer = {};
  /// Shell patterns of the parameters that are not trained, or of their layers.
  std::vector<std::string> frozen = {};
  /// The first that matches a parameter counts.
  std::vector<OptimizerGroup> groups = {};
  /// Above 0, each update also moves an average of the weights 1 - ema of the way to them.
  double ema = 0;
  /// A 16-bit type that holds the values of all frozen parameters, if any does. The devices then keep them in it.
  ElementType frozen_type = ElementType::Float32;
  /// If so, the strategy `pipeline` keeps even to a single one.
  bool microbatches_are_given = false;
};

}  // namespace soybean
