#include "ops/cast/cast.h"

#include <string>

#include "engine/graph/graph.h"
#include "ops/cast/cast_body.h"
#include "ops/kernels/elementwise.h"

namespace soybean {
namespace {

class Cast final : public StoringOp<CastBody> {
 public:
  explicit Cast(CastBody types)
      : StoringOp("cast", Signature("x[...] -> y[...]").type("x", types.from).type("y", types.to).any_order(), types) {}

  Tensors gradient(const GradientArgs& args) const override { return {cast(args.dy(), body().from)}; }

  Work work(const Tile& tile, double flops, DeviceKind /*kind*/) const override {
    return {flops,
            static_cast<double>(tile.outputs[0].volume() * (element_bytes(body().from) + element_bytes(body().to)))};
  }
};

}  // namespace

Tensor cast(Tensor x, ElementType type) {
  if (type == ElementType::Float64) throw InputError("cast: no op takes float64; cast to float32");
  return x.type() == type ? x : apply_op<Cast>({x}, CastBody{x.type(), type});
}

Tensor before_casts(Tensor x) {
  Graph& graph = x.graph();
  if (graph.tensor(x.id()).producer < 0) return x;
  const Node& node = graph.producer(x.id());
  return dynamic_cast<const Cast*>(node.op.get()) != nullptr ? before_casts({graph, node.inputs.front()}) : x;
}

}  // namespace soybean
