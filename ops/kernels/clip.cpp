#include "ops/kernels/clip.h"

#include <cmath>
#include <limits>

#include "engine/graph/graph.h"

namespace soybean {
namespace {

class ClipGradient final : public SingleStep {
 public:
  ClipGradient(std::string name, ChainStep mask) : name_(std::move(name)), mask_(mask) {}

  std::string name() const override { return name_; }
  Signature signature() const override {
    return Signature("dy[...], y[...] -> dx[...]").in_place("dx", "dy").any_order().any_float();
  }
  std::optional<ChainStep> step(size_t input) const override {
    return input == 0 ? std::optional(mask_) : std::nullopt;
  }

 private:
  std::string name_;
  ChainStep mask_;
};

float rounded(float bound, ElementType type) {
  return type == ElementType::BFloat16 ? static_cast<float>(BFloat16(bound)) : bound;
}

}  // namespace

Signature Clip::signature() const { return Signature("x[...] -> y[...]").in_place("y", "x").any_order().any_float(); }

// Written with y, which the next layer keeps anyway, so that x can be overwritten. At a bound, y is that bound as its
// own type holds it.
Tensors Clip::gradient(const GradientArgs& args) const {
  const ElementType type = args.output().type();
  const ChainStep mask{ChainStep::Kind::Mask, rounded(least_, type), rounded(most_, type)};
  return {apply_op<ClipGradient>({args.dy(), args.output()}, name_ + " dx", mask)};
}

void Clip::adopt_choices(const Tile& tile, const KernelArgs& own, const std::vector<std::vector<float>>& other,
                         float margin) const {
  for (int64_t i = 0, count = tile.outputs[0].volume(); i < count; ++i) {
    for (const auto& [bound, inwards] : {std::pair(least_, 1.0F), {most_, -1.0F}}) {
      const float distance = std::abs(own.inputs[0][i] - bound);
      if (!(distance < margin)) continue;
      const bool reached = other[0][i] == bound || other[0][i] == rounded(bound, ElementType::BFloat16);
      const float least_step =
          std::max(std::abs(bound) * std::numeric_limits<float>::epsilon(), std::numeric_limits<float>::min());
      own.outputs[0][i] = reached ? bound : bound + inwards * std::max(distance, least_step);
    }
  }
}

}  // namespace soybean
