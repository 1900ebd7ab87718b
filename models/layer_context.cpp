#include "models/layer_context.h"

#include <utility>

#include "engine/core/error.h"

namespace soybean {

Tensor LayerContext::declare(const std::string& role, Builder::Parameter parameter) {
  parameter.name = layer_.name_of(role);
  // Imported layers that give one name share the tensor.
  if (const Tensor shared = builder_.find(parameter.name); shared && layer_.names.contains(role)) return shared;
  parameter.is_constant = layer_.constants.contains(role);
  parameter.follows_classes = layer_.follows_classes;
  if (imported_) {
    // A head with another number of classes has no use for the file's values.
    const HostTensor& value = imported_->weights.at(parameter.name);
    if (value.shape == parameter.shape) parameter.value = {imported_, &value};
    const auto stored = imported_->vector_shapes.find(parameter.name);
    if (parameter.value && stored != imported_->vector_shapes.end()) parameter.stored_shape = stored->second;
  }
  return builder_.declare(std::move(parameter));
}

Tensor LayerContext::parameter(const std::string& role, const Shape& shape, double deviation, double mean) {
  return declare(role, {"", shape, deviation, mean});
}

Tensor LayerContext::statistic(const std::string& role, const Shape& shape, double value) {
  return declare(role, {"", shape, 0, value, false});
}

void LayerContext::counter(const std::string& role) {
  if (layer_.names.empty() || layer_.names.contains(role)) builder_.counter(layer_.name_of(role));
}

Tensor LayerContext::weight(const Shape& shape, double deviation, double mean) {
  if (tied_ == nullptr) return parameter("weight", shape, deviation, mean);
  const std::string other = tied_->name_of("weight");
  const Tensor shared = builder_.find(other);
  if (!shared) throw InputError("it is tied to {} '{}', which has no weight", tied_->op.type, tied_->name);
  if (shared.shape() != shape) {
    throw InputError("its weight has shape {}, so it cannot be tied to that of {} '{}', which has shape {}",
                     to_string(shape), tied_->op.type, tied_->name, to_string(shared.shape()));
  }
  return layer_.name_of("weight") == other ? shared : builder_.tie("weight", other);
}

}  // namespace soybean
