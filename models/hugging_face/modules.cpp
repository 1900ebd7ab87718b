#include "models/hugging_face/modules.h"

#include "ops/ops.h"

namespace soybean {

Modules& Modules::at(const std::string& name) {
  builder_.layer(layer_ = name);
  return *this;
}

Tensor Modules::add(const std::string& role, Builder::Parameter parameter) {
  parameter.name = layer_.empty() ? role : layer_ + "." + role;
  if (layer_.empty()) builder_.layer(role);
  if (!base_.empty() && parameter.name.starts_with(base_))
    parameter.also_read.push_back(parameter.name.substr(base_.size()));
  return builder_.declare(std::move(parameter));
}

Tensor Modules::linear(Tensor x, int64_t out, bool bias) {
  const Tensor y = soybean::linear(x, matrix({out, x.shape().back()}));
  return bias ? with_bias(y) : y;
}

Tensor Modules::with_bias(Tensor y) { return ops::add_last_bias(y, add("bias", {"", {y.shape().back()}})); }

Tensor Modules::layer_norm(Tensor x, double eps) {
  const Tensor weight = add("weight", {"", {x.shape().back()}, 0, 1});
  return ops::layer_norm(x, weight, add("bias", {"", {x.shape().back()}}), eps);
}

Tensor Modules::rms_norm(Tensor x, double eps) {
  return ops::rms_norm(x, add("weight", {"", {x.shape().back()}, 0, 1}), eps);
}

Tensor Modules::dropout(Tensor x, double p) const { return training_only(p) > 0 ? soybean::dropout(x, p, layer_) : x; }

Tensor Modules::table(int64_t vocabulary, int64_t features, bool tied) {
  Builder::Parameter table{"", {vocabulary, features}, deviation_};
  if (tied) table.also_read = {"lm_head.weight"};
  return add("weight", table);
}

Tensor language_head(Builder& builder, const std::string& table, bool tied, double deviation) {
  builder.layer("lm_head");
  return tied ? builder.find(table) : builder.parameter("weight", builder.find(table).shape(), deviation);
}

}  // namespace soybean
