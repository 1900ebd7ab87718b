#include "ops/cast/cast.h"

#include <string>

#include "engine/graph/graph.h"
#include "ops/cast/cast_body.h"
#include "ops/kernels/elementwise.h"

namespace soybean {
namespace {

class Cast final : public ElementwiseOp<Cast> {
 public:
  explicit Cast(CastBody body) : body_(body) {}

  std::string name() const override { return "cast"; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").type("x", body_.from).type("y", body_.to).any_order();
  }
  CastBody body(const Tile& /*tile*/) const { return body_; }
  Tensors gradient(const GradientArgs& args) const override { return {cast(args.dy(), body_.from)}; }
  Work work(const Tile& tile, double flops, DeviceKind /*kind*/) const override {
    return {flops,
            static_cast<double>(tile.outputs[0].volume() * (element_bytes(body_.from) + element_bytes(body_.to)))};
  }

 private:
  CastBody body_;
};

}  // namespace

Tensor cast(Tensor x, ElementType type) { return x.type() == type ? x : apply_op<Cast>({x}, CastBody{x.type(), type}); }

Tensor before_casts(Tensor x) {
  Graph& graph = x.graph();
  if (graph.tensor(x.id()).producer < 0) return x;
  const Node& node = graph.producer(x.id());
  return dynamic_cast<const Cast*>(node.op.get()) != nullptr ? before_casts({graph, node.inputs.front()}) : x;
}

}  // namespace soybean
