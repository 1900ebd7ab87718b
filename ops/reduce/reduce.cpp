#include "ops/reduce/reduce.h"

#include <string>
#include <vector>

#include "engine/core/text.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/reduction.h"
#include "ops/reduce/reduce_body.h"

namespace soybean {
namespace {

class Mean final : public TotalOp {
 public:
  explicit Mean(int64_t count)
      : TotalOp("mean", Signature("x[...] -> y[]").any_order(), {1 / static_cast<double>(count)}) {}

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x] = args.inputs<1>();
    std::vector<std::string> indices;
    while (indices.size() < x.shape().size()) indices.push_back(open_index(indices.size()));
    const Signature signature =
        Signature("dy[] -> dx[" + join(indices, ",") + "]").order(x.graph().tensor(x.id()).order);
    return {apply_op<BodyOp<SpreadBody>>({args.dy()}, "mean dx", signature, SpreadBody{static_cast<float>(weight())})};
  }
};

}  // namespace

Tensor mean(Tensor x) { return apply_op<Mean>({x}, volume(x.shape())); }

}  // namespace soybean
