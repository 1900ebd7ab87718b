#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/core/host_tensor.h"
#include "engine/graph/graph.h"
#include "models/model.h"

namespace soybean {

inline constexpr std::string_view kSamplesInput = "samples";
inline constexpr std::string_view kLabelsInput = "labels";

struct Parameter {
  std::string name;
  /// The position of its layer in the model.
  size_t layer = 0;
  Shape shape;
  /// Of its initial values.
  double deviation = 0;
  double mean = 0;
  /// False for a running statistic.
  bool learned = true;
  /// Whether --classes changes its size: it belongs to the last layer with an `out`, or to one after that.
  bool follows_classes = false;
  /// Whether its value belongs to the imported model, and not to the weights.
  bool is_constant = false;
};

enum class Mode {
  Training,    ///< Forward, backward and updates. The one result is the loss.
  Evaluation,  ///< Forward, without dropout. The results are the loss and each label's rank.
  Prediction,  ///< The same forward pass. The one result is each class's score.
};

/// A model's graph for one step at one batch size.
struct Network {
  std::unique_ptr<Graph> graph;
  std::vector<Parameter> parameters;
  /// The shape of one sample after each layer.
  std::vector<Shape> outputs;
  /// The weights of the ONNX file that the model came from, if it did.
  std::shared_ptr<const ImportedModel> imported = {};

  int64_t classes() const { return outputs.back().front(); }
};

/// Adds a model's layers to a graph, one at a time.
class NetworkBuilder final : private LayerContext {
 public:
  /// `frozen` must outlive it.
  NetworkBuilder(Shape input, int64_t batch, Mode mode, const std::vector<std::string>& frozen);

  /// Throws InputError, without the layer's name or line, where shapes do not fit.
  Tensor add(const Layer& layer);
  Network& network() { return network_; }
  /// Those that are learned and not frozen. Throws InputError for a pattern that freezes nothing.
  Tensors trained_parameters() const;

 private:
  bool training() const override { return mode_ == Mode::Training; }
  Tensor parameter(const std::string& role, const Shape& shape, double deviation, double mean) override;
  Tensor statistic(const std::string& role, const Shape& shape, double value) override;
  bool is_frozen(Tensor parameter) const override { return frozen_ids_.contains(parameter.id()); }
  Tensor declare(Parameter parameter);

  Network network_;
  Mode mode_;
  const std::vector<std::string>& frozen_;
  std::set<std::string> matched_;
  std::set<int> frozen_ids_;
  const Layer* layer_ = nullptr;
  /// The input, then each layer's output.
  Tensors values_;
};

/// Throws InputError, with the layer and its line, where shapes do not fit.
Network build_network(const Model& model, int64_t batch, Mode mode = Mode::Training);

/// The same seed and name always give the same values.
HostTensor initial_value(const Parameter& parameter, uint64_t seed);

}  // namespace soybean
