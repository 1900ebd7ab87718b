#include "ops/loss/losses.h"

#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/loss/losses_body.h"
#include "ops/reduce/reduce.h"

namespace soybean {
namespace {

class PenaltyOp final : public BodyOp<PenaltyBody> {
 public:
  PenaltyOp(const char* name, Penalty penalty)
      : BodyOp(name, Signature("x[...], target[...] -> loss[...]").any_order(), {penalty}), penalty_(penalty) {}

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, targets] = args.inputs<2>();
    const Signature signature = Signature("x[...], target[...], dy[...] -> dx[...]").in_place("dx", "dy").any_order();
    return {apply_op<BodyOp<PenaltyGradientBody>>({x, targets, args.dy()}, name() + " dx", signature,
                                                  PenaltyGradientBody{penalty_}),
            {}};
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
