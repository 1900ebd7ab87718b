#pragma once

#include <string>

#include "models/builder.h"
#include "models/layer.h"

namespace soybean {

/// What a layer can ask of the builder, by the roles that its tensors have in it.
class LayerContext {
 public:
  /// `tied` is the layer whose weight it uses, or null. All must outlive it.
  LayerContext(Builder& builder, const Layer& layer, const Layer* tied)
      : builder_(builder), layer_(layer), tied_(tied) {}

  const std::string& name() const { return layer_.name; }
  bool training() const { return builder_.training(); }
  bool is_frozen(Tensor parameter) const { return builder_.is_frozen(parameter); }

  // These are the builder's calls.
  Tensor parameter(const std::string& role, const Shape& shape, double deviation, double mean = 0);
  Tensor statistic(const std::string& role, const Shape& shape, double value, double momentum);
  void counter(const std::string& role) { builder_.counter(layer_.name_of(role)); }
  /// The parameter "weight", or the one that the layer is tied to.
  Tensor weight(const Shape& shape, double deviation, double mean = 0);

 private:
  Tensor declare(const std::string& role, Builder::Parameter parameter);

  Builder& builder_;
  const Layer& layer_;
  const Layer* tied_;
};

}  // namespace soybean
