#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/tensor.h"
#include "ops/kernels/sliding.h"

namespace soybean {

class LayerContext;

/// What a layer computes. The functions of layers.h make these, for every reader.
struct LayerOp {
  /// As a model file names it.
  std::string type;
  /// Adds its ops and returns its output. Throws InputError where the inputs do not fit.
  std::function<Tensor(const Tensors& inputs, LayerContext& context)> build;
  /// What it was made of, under a model file's keys, for those that write a model out.
  std::map<std::string, std::vector<double>> numbers = {};
  std::map<std::string, bool> flags = {};
  Windows windows = {};
  /// For a layer whose number of outputs is free: the same with another.
  std::function<LayerOp(int64_t outputs)> with_outputs = {};
};

/// What `from` calls the model's input, unless a layer has that name.
inline constexpr std::string_view kInputName = "input";
inline constexpr int kMaxLayers = 10'000;

struct Layer {
  /// Unique in its model. An unnamed layer goes by its position from 0, as in PyTorch's Sequential.
  std::string name;
  /// "net.yaml:7"
  std::string origin;
  LayerOp op;
  /// The positions of the layers that it reads; -1 is the model's input.
  std::vector<int> inputs = {};
  /// What the model file fixes it to split: one word for all cuts, one for each, or none.
  std::vector<std::string> split = {};
  /// The position of the earlier layer whose weight it uses.
  std::optional<int> tie = {};
  /// Whether its parameters change their size with the number of classes.
  bool follows_classes = false;
  /// For an imported layer, the name of each of its tensors, by role. Others go by `<layer>.<role>`.
  std::map<std::string, std::string> names = {};
  /// The roles whose values are part of an imported model: they neither train nor go into a weights file.
  std::set<std::string> constants = {};

  std::string name_of(const std::string& role) const {
    return names.contains(role) ? names.at(role) : name + "." + role;
  }
  /// "net.yaml:7: conv 'conv3'"
  std::string describe() const { return origin + ": " + op.type + " '" + name + "'"; }
};

}  // namespace soybean
