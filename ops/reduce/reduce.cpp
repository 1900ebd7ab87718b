#include "ops/reduce/reduce.h"

#include <string>
#include <vector>

#include "engine/core/text.h"
#include "ops/activation/activation.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/loops.h"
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
        Signature(fmt::format("dy[] -> dx[{}]", fmt::join(indices, ","))).order(x.graph().tensor(x.id()).order);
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

// The host sums the partial sums of a result, so these are combined first.
Tensor largest(Tensor x, const std::vector<int>& dims) {
  return own_copy(reduce_dims("largest", x, dims, Reduction::Max));
}

// Each step's partial sums combine by their largest, so a row may be split.
Tensor argmax(Tensor x) {
  const Indexed all{"x", ending_in("classes", x)};
  if (x.shape().back() > 1 << 24) throw InputError("argmax: a row has {} elements, over 2^24", x.shape().back());
  Indexed one = all.named("y").typed(ElementType::Float32);
  one.dims.back() = kUnitIndex;
  const auto step = [&](const char* name, const std::vector<Indexed>& operands, const Tensors& inputs) {
    const auto kernel = [finds_index = inputs.size() > 1](const Tile& tile, Loops loops) {
      const Box& box = tile.inputs[0];
      return loops.row_reduction(LargestOrItsIndex{finds_index, box[box.rank() - 1].begin}, grid_of(box), tile.type);
    };
    const auto none = [count = inputs.size()](const GradientArgs& /*args*/) { return Tensors(count); };
    return apply_loops(name, signature_of(operands, {one}).reduction("y", Reduction::Max), inputs, kernel, none)
        .front();
  };
  const Tensor most = step("row largest", {all}, {x});
  return abs(step("argmax", {all, one.named("most")}, {x, most}));
}

}  // namespace ops
}  // namespace soybean
