#include "ops/softmax/softmax.h"

#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/softmax/softmax_body.h"
#include "ops/view/view.h"

namespace soybean::ops {

namespace {

Tensor apply_softmax(Tensor given, int dim, bool logarithm) {
  const std::string name = logarithm ? "log_softmax" : "softmax";
  const Tensor x = move_dim(given, checked_dim(name, given, dim), -1);
  const Indexed all{"x", ending_in("classes", x)};
  const Indexed total{"total", plain_indices(all.dims.size() - 1), StorageOrder::RowMajor, ElementType::Float32};
  const Indexed most = total.named("most");
  // dx is the whole gradient, including what flows through the two sums.
  const auto gradient = [=](const GradientArgs& args) -> Tensors {
    const Indexed dy = all.named("dy");
    const Indexed y = all.named("y");
    const Tensor sum = apply_loops(name + " sums", signature_of({dy, y}, {total}).flops(2), {args.dy(), args.output()},
                                   by_rows(SoftmaxGradientSum{{}, logarithm}))
                           .front();
    return {apply_loops(name + " dx", signature_of({dy, y, total}, {all.named("dx")}).in_place("dx", "dy").flops(3),
                        {args.dy(), args.output(), sum}, by_elements(SoftmaxGradientBody{logarithm}))
                .front(),
            {},
            {}};
  };
  Tensor y;
  {
    const Graph::Joining joining(x.graph(), x.graph().add_group(name));
    const Tensor largest = apply_loops("largest", signature_of({all}, {most}).reduction("most", Reduction::Max), {x},
                                       by_rows(RowLargest()))
                               .front();
    const Tensor sum = apply_loops("exponentials", signature_of({all, most}, {total}).flops(10), {x, largest},
                                   by_rows(RowExponentials()))
                           .front();
    y = apply_loops(name, signature_of({all, most, total}, {all.named("y")}).in_place("y", "x").flops(10),
                    {x, largest, sum}, by_elements(SoftmaxBody{logarithm}), gradient,
                    {logarithm ? Form::Kind::Other : Form::Kind::Softmax})
            .front();
  }
  return move_dim(y, -1, dim);
}

}  // namespace

Tensor softmax(Tensor x, int dim) { return apply_softmax(x, dim, false); }
Tensor log_softmax(Tensor x, int dim) { return apply_softmax(x, dim, true); }

}  // namespace soybean::ops
