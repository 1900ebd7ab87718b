#include "ops/relu/relu.h"

#include <cmath>
#include <limits>

#include "engine/graph/graph.h"
#include "ops/kernels/epilogue.h"

namespace soybean {
namespace {

class ReluGradient final : public EpilogueOp {
 public:
  std::string name() const override { return "relu dx"; }
  Signature signature() const override {
    return Signature("dy[...], y[...] -> dx[...]").in_place("dx", "dy").any_order();
  }
  Epilogue epilogue() const override { return {.mask = true}; }
};

class Relu final : public EpilogueOp {
 public:
  std::string name() const override { return "relu"; }
  Signature signature() const override { return Signature("x[...] -> y[...]").in_place("y", "x").any_order(); }
  Epilogue epilogue() const override { return {.relu = true}; }

  // Written with y, which the next layer keeps anyway, so that x can be overwritten.
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<ReluGradient>({args.dy(), args.output()})};
  }

  bool chooses() const override { return true; }

  void adopt_choices(const Tile& tile, const KernelArgs& own, const std::vector<std::vector<float>>& other,
                     float margin) const override {
    for (int64_t i = 0, count = tile.outputs[0].volume(); i < count; ++i) {
      const float distance = std::abs(own.inputs[0][i]);
      if (distance < margin)
        own.outputs[0][i] = other[0][i] > 0 ? std::max(distance, std::numeric_limits<float>::min()) : 0;
    }
  }
};

}  // namespace

Tensor relu(Tensor x) { return apply_op<Relu>({x}); }

}  // namespace soybean
