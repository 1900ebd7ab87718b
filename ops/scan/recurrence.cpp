#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/scan/recurrence_body.h"
#include "ops/scan/scan.h"

namespace soybean::ops {
namespace {

MakeKernel recurrence_kernel(int dim, bool has_factors, bool is_gradient) {
  return [=](const Tile& tile, Loops loops) {
    const AroundDim x(tile.inputs[0], dim);
    const RecurrenceBody body{x.range.size(), x.inner, has_factors, is_gradient};
    const Grid grid = checked_grid(x.outer, x.inner);
    if (loops.gpu() != nullptr) return loops.elementwise(body, grid, ElementType::Float32);
    return make_kernel([=](const KernelArgs& args) {
      for_each_block(grid, [&](Range rows, Range columns) {
        with_best_instructions([=, operands = Operands(args)] {
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            for (int64_t turn = 0; turn < body.length; ++turn)
              vectorised(columns, [&](int64_t column) { body.step(operands, row, turn, column); });
          }
        });
      });
    });
  };
}

}  // namespace

Tensor recurrence(Tensor x, int dim, Tensor factors) {
  dim = checked_dim("recurrence", x, dim);
  const auto has_factors = static_cast<bool>(factors);
  const auto signature = [like = indexed("", x).typed(ElementType::Float32), dim](const IndexNames& inputs,
                                                                                  const IndexNames& outputs) {
    std::array<std::vector<Indexed>, 2> sides;
    for (const std::string& name : inputs) sides[0].push_back(like.named(name));
    for (const std::string& name : outputs) sides[1].push_back(like.named(name));
    return signature_of(sides[0], sides[1]).whole(like.dims[dim]).flops(2);
  };
  const auto gradient = [=](const GradientArgs& args) {
    const MakeKernel kernel = recurrence_kernel(dim, has_factors, true);
    if (!has_factors) return apply_loops("recurrence dx", signature({"dy"}, {"dx"}), {args.dy()}, kernel);
    return apply_loops("recurrence dx", signature({"dy", "factors", "y"}, {"dx", "dfactors"}),
                       {args.dy(), args.inputs<2>()[1], args.output()}, kernel);
  };
  return apply_loops("recurrence", signature(has_factors ? IndexNames{"x", "factors"} : IndexNames{"x"}, {"y"}),
                     has_factors ? Tensors{x, factors} : Tensors{x}, recurrence_kernel(dim, has_factors, false),
                     gradient)
      .front();
}

}  // namespace soybean::ops
