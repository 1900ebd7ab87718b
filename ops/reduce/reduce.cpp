#include "ops/reduce/reduce.h"

#include <string>
#include <vector>

#include "engine/core/text.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/mapping.h"
#include "ops/kernels/reduction.h"
#include "ops/reduce/reduce_body.h"
#include "ops/view/view.h"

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

namespace ops {

namespace {

Tensor reduce_dims(const char* name, Tensor x, const std::vector<int>& dims, Reduction reduction,
                   bool averages = false) {
  const Indexed from = indexed("x", x);
  Indexed to = from.named("y");
  double count = 1;
  for (const int dim : dims) {
    if (std::exchange(to.dims[checked_dim(name, x, dim)], kUnitIndex) != kUnitIndex)
      count *= static_cast<double>(x.shape()[checked_dim(name, x, dim)]);
  }
  return reduce_to(name, x, from, to, reduction, averages ? 1 / count : 1);
}

}  // namespace

Tensor sum(Tensor x, const std::vector<int>& dims) { return reduce_dims("sum", x, dims, Reduction::Sum); }
Tensor mean(Tensor x, const std::vector<int>& dims) { return reduce_dims("mean", x, dims, Reduction::Sum, true); }

// The host sums the addends of a result, so these are combined first.
Tensor largest(Tensor x, const std::vector<int>& dims) {
  return own_copy(reduce_dims("largest", x, dims, Reduction::Max));
}

}  // namespace ops
}  // namespace soybean
