#include "ops/loss/losses.h"

#include <cmath>

#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/loss/losses_body.h"
#include "ops/reduce/reduce.h"

namespace soybean {
namespace {

/// l1's takes the side that x is on, which rounding can flip.
class PenaltyGradient final : public BodyOp<PenaltyGradientBody> {
 public:
  PenaltyGradient(const std::string& name, Penalty penalty)
      : BodyOp(name, Signature("x[...], target[...], dy[...] -> dx[...]").in_place("dx", "dy").any_order(), {penalty}),
        has_corner_(penalty == Penalty::Absolute) {}

  bool chooses() const override { return has_corner_; }
  void adopt_choices(const Tile& tile, const KernelArgs& own, const std::vector<std::vector<float>>& other,
                     float margin) const override {
    for (int64_t i = 0, count = tile.outputs[0].volume(); i < count; ++i) {
      if (!(std::abs(own.inputs[0][i] - own.inputs[1][i]) < margin)) continue;
      own.outputs[0][i] = other[0][i] == 0 ? 0 : std::copysign(own.inputs[2][i], other[0][i]);
    }
  }

 private:
  bool has_corner_;
};

class PenaltyOp final : public BodyOp<PenaltyBody> {
 public:
  PenaltyOp(const char* name, Penalty penalty)
      : BodyOp(name, Signature("x[...], target[...] -> loss[...]").any_order(), {penalty}), penalty_(penalty) {}

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, targets] = args.inputs<2>();
    return {apply_op<PenaltyGradient>({x, targets, args.dy()}, name() + " dx", penalty_), {}};
  }

 private:
  Penalty penalty_;
};

}  // namespace

Tensor mse_loss(Tensor x, Tensor targets) { return mean(apply_op<PenaltyOp>({x, targets}, "mse", Penalty::Squared)); }

Tensor l1_loss(Tensor x, Tensor targets) { return mean(apply_op<PenaltyOp>({x, targets}, "l1", Penalty::Absolute)); }

Tensor binary_cross_entropy_with_logits(Tensor x, Tensor targets) {
  return mean(apply_op<PenaltyOp>({x, targets}, "bce", Penalty::BinaryCrossEntropy));
}

}  // namespace soybean
