#include "ops/optimizer/optimizer.h"

#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/optimizer/optimizer_body.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

template <typename Body>
std::shared_ptr<const Op> update_op(std::string name, const Signature& signature, Body body) {
  return std::make_shared<BodyOp<Body, UpdateOp>>(std::move(name), signature, body);
}

}  // namespace

void update(const Sgd& sgd, Tensor parameter, Tensor gradient) {
  Graph& graph = parameter.graph();
  if (sgd.momentum == 0) {
    graph.update(update_op("sgd", Signature("w[...], g[...] -> w[...]").flops(4), PlainSgdBody(sgd)), parameter,
                 gradient, {});
  } else {
    graph.update(update_op("sgd", Signature("w[...], g[...], m[...] -> w[...], m[...]").flops(8), MomentumBody(sgd)),
                 parameter, gradient, {"momentum_buffer"});
  }
}

void update(const AdamW& adamw, Tensor parameter, Tensor gradient) {
  const Signature signature = Signature("w[...], g[...], m[...], v[...] -> w[...], m[...], v[...]").flops(14);
  parameter.graph().update(update_op("adamw", signature, AdamWBody(adamw)), parameter, gradient,
                           {"exp_avg", "exp_avg_sq"});
}

}  // namespace soybean
