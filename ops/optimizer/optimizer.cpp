#include "ops/optimizer/optimizer.h"

#include <memory>
#include <string>

#include <fmt/format.h>

#include "engine/graph/graph.h"
#include "ops/kernels/parameter_op.h"
#include "ops/optimizer/optimizer_body.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

template <typename Rule>
void add_update(const char* name, Rule rule, double flops, Tensor parameter, Tensor gradient, Tensor factor) {
  Graph& graph = parameter.graph();
  Tensors inputs = {parameter, gradient};
  std::string states;
  for (const char* state : Rule::kStates) {
    inputs.push_back(graph.state(parameter, state));
    states += fmt::format(", {}[...]", state);
  }
  Signature signature(fmt::format("w[...], g[...]{0}{1} -> w[...]{0}", states, factor ? ", factor[]" : ""));
  signature.overwrites("w").type("w", ElementType::Float32).any_float().flops(flops);
  for (const char* state : Rule::kStates) signature.overwrites(state).type(state, ElementType::Float32);

  if (!factor) {
    using Body = UpdateBody<Rule, false>;
    graph.apply_to(parameter, std::make_shared<ParameterOp<Body, UpdateOp>>(name, signature, Body{rule}), inputs);
    return;
  }
  using Body = UpdateBody<Rule, true>;
  inputs.push_back(factor);
  signature.type("factor", ElementType::Float32);
  graph.apply_to(parameter, std::make_shared<ParameterOp<Body>>(name, signature, Body{rule}), inputs);
}

}  // namespace

void update(const Sgd& sgd, Tensor parameter, Tensor gradient, Tensor factor) {
  if (sgd.momentum == 0) return add_update("sgd", PlainSgdRule(sgd), 4, parameter, gradient, factor);
  add_update("sgd", MomentumRule(sgd), 8, parameter, gradient, factor);
}

void update(const AdamW& adamw, Tensor parameter, Tensor gradient, Tensor factor) {
  add_update("adamw", AdamWRule(adamw), 14, parameter, gradient, factor);
}

void update(const Sgd& sgd, Tensor parameter, Tensor gradient) { update(sgd, parameter, gradient, {}); }
void update(const AdamW& adamw, Tensor parameter, Tensor gradient) { update(adamw, parameter, gradient, {}); }

}  // namespace soybean
