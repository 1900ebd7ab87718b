#pragma once

#include <string>

#include "ops/kernels/chain.h"
#include "ops/kernels/form.h"

namespace soybean {

/// y = min(max(x, least), most), of which ReLU is one. No gradient passes where y is at a bound.
class Clip final : public SingleStep, public FormedOp {
 public:
  Clip(std::string name, float least, float most) : name_(std::move(name)), least_(least), most_(most) {}

  std::string name() const override { return name_; }
  Form form() const override { return {.settings = {least_, most_}}; }
  Signature signature() const override;
  std::optional<ChainStep> step(size_t /*input*/) const override {
    return ChainStep{ChainStep::Kind::Clip, least_, most_};
  }
  Tensors gradient(const GradientArgs& args) const override;

  bool chooses() const override { return true; }
  void adopt_choices(const Tile& tile, const KernelArgs& own, const std::vector<std::vector<float>>& other,
                     float margin) const override;

 private:
  std::string name_;
  float least_;
  float most_;
};

}  // namespace soybean
