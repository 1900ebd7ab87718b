#include "ops/optimizer/gradients.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "engine/core/text.h"
#include "ops/kernels/parameter_op.h"
#include "ops/kernels/reduction.h"
#include "ops/optimizer/gradients_body.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

Tensor sum_scalars(const Tensors& terms) {
  std::vector<std::string> operands;
  while (operands.size() < terms.size()) operands.push_back(fmt::format("x{}[]", operands.size()));
  return apply_op<StoringOp<ScalarSumBody>>(
      terms, "sum", Signature(fmt::format("{} -> squares[]", fmt::join(operands, ", "))).on_partials(),
      ScalarSumBody{static_cast<int>(terms.size())});
}

}  // namespace

Tensor accumulate(Tensor parameter, Tensor gradient) {
  Graph& graph = parameter.graph();
  const Signature signature = Signature("sum[...], g[...] -> sum[...]")
                                  .overwrites("sum")
                                  .type("sum", ElementType::Float32)
                                  .any_float()
                                  .on_partials();
  const auto op = std::make_shared<ParameterOp<AccumulateBody, UpdateOp>>("accumulate", signature, AccumulateBody());
  return graph.apply_to(parameter, op, {graph.state(parameter, "grad", TensorKind::Accumulator), gradient}).front();
}

Tensor squared_norm(Tensor parameter, Tensor gradient) {
  const auto op =
      std::make_shared<TotalOp>("squared norm", Signature("g[...] -> squares[]").flops(2), RowTotal{1, true});
  return parameter.graph().apply_to(parameter, op, {gradient}).front();
}

Clipping clip_by_norm(Tensors squares, double limit) {
  Graph& graph = squares.at(0).graph();
  const Graph::Joining joining(graph, graph.add_group("clip_norm"));
  do {
    Tensors sums;
    for (auto first = squares.begin(); first != squares.end();) {
      const auto last = first + std::min<int64_t>(kMaxOperands, squares.end() - first);
      sums.push_back(sum_scalars({std::exchange(first, last), last}));
    }
    squares = std::move(sums);
  } while (squares.size() > 1);
  const Signature signature("squares[] -> norm[], factor[]");
  const Tensors outputs = graph.apply(
      std::make_shared<StoringOp<ClipFactorBody>>("clip factor", signature, ClipFactorBody{static_cast<float>(limit)}),
      squares);
  return {outputs[0], outputs[1]};
}

}  // namespace soybean
