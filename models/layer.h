#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/tensor.h"

namespace soybean {

class LayerContext;

/// Adds a layer's ops and returns its output. Throws InputError where the inputs do not fit.
using LayerOp = std::function<Tensor(const Tensors& inputs, LayerContext& context)>;

/// What `from` calls the model's input, unless a layer has that name.
inline constexpr std::string_view kInputName = "input";
inline constexpr int kMaxLayers = 10'000;

struct Layer {
  /// Unique in its model. An unnamed layer goes by its position from 0, as in PyTorch's Sequential.
  std::string name;
  /// "net.yaml:7"
  std::string origin;
  std::string type;
  LayerOp op;
  /// The positions of the layers that it reads; -1 is the model's input.
  std::vector<int> inputs = {};
  /// What the model file fixes it to split: one word for all cuts, one for each, or none.
  std::vector<std::string> split = {};
  /// The position of the earlier layer whose weight it uses.
  std::optional<int> tie = {};
  /// Whether its parameters change their size with the number of classes.
  bool follows_classes = false;

  std::string name_of(const std::string& role) const { return name + "." + role; }
  /// "net.yaml:7: conv 'conv3'"
  std::string describe() const { return origin + ": " + type + " '" + name + "'"; }
};

}  // namespace soybean
