#pragma once

#include <string>

#include "models/builder.h"

namespace soybean {

/// PyTorch's modules, each a layer of the builder with its parameters under PyTorch's names.
class Modules {
 public:
  /// A file of the model without its head lacks `base`, which starts the names of all but that. Matrices start as
  /// N(0, deviation²).
  Modules(Builder& builder, std::string base, double deviation)
      : builder_(builder), base_(std::move(base)), deviation_(deviation) {}

  Builder& builder() const { return builder_; }
  double deviation() const { return deviation_; }

  /// Begins the layer of that name.
  Modules& at(const std::string& name);

  /// Adds `<layer>.<role>`, as `parameter` describes it but for its name.
  Tensor add(const std::string& role, Builder::Parameter parameter);
  Tensor matrix(const Shape& shape) { return add("weight", {"", shape, deviation_}); }

  /// With weight[out, in].
  Tensor linear(Tensor x, int64_t out, bool bias);

  Tensor with_bias(Tensor y);
  Tensor layer_norm(Tensor x, double eps);
  Tensor rms_norm(Tensor x, double eps);
  Tensor dropout(Tensor x, double p) const;

  /// The probability and key for dropout inside this layer's attention.
  double training_only(double p) const { return builder_.training() ? p : 0; }
  const std::string& layer() const { return layer_; }

  /// A language model's table, which is its head's weight too if that is `tied`.
  Tensor table(int64_t vocabulary, int64_t features, bool tied);

 private:
  Builder& builder_;
  std::string base_;
  double deviation_;
  std::string layer_;
};

/// The weight of `lm_head`: the parameter `table` if it is `tied`, and otherwise one like it.
Tensor language_head(Builder& builder, const std::string& table, bool tied, double deviation);

}  // namespace soybean
