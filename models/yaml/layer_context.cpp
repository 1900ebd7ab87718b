#include "models/yaml/layer_context.h"

#include <utility>

#include "engine/core/error.h"

namespace soybean {

Tensor LayerContext::declare(const std::string& role, Builder::Parameter parameter) {
  parameter.name = layer_.name_of(role);
  parameter.follows_classes = layer_.follows_classes;
  return builder_.declare(std::move(parameter));
}

Tensor LayerContext::parameter(const std::string& role, const Shape& shape, double deviation, double mean) {
  return declare(role, {"", shape, deviation, mean});
}

Tensor LayerContext::statistic(const std::string& role, const Shape& shape, double value, double momentum) {
  return declare(role, {.name = "", .shape = shape, .mean = value, .learned = false, .momentum = momentum});
}

Tensor LayerContext::weight(const Shape& shape, double deviation, double mean) {
  if (tied_ == nullptr) return parameter("weight", shape, deviation, mean);
  const std::string other = tied_->name_of("weight");
  const Tensor shared = builder_.find(other);
  if (!shared) throw InputError("it is tied to {} '{}', which has no weight", tied_->type, tied_->name);
  if (shared.shape() != shape) {
    throw InputError("its weight has shape {}, so it cannot be tied to that of {} '{}', which has shape {}",
                     to_string(shape), tied_->type, tied_->name, to_string(shared.shape()));
  }
  return builder_.tie("weight", other);
}

}  // namespace soybean
