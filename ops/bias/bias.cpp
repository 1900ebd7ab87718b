#include "ops/bias/bias.h"

#include "ops/kernels/chain.h"
#include "ops/kernels/form.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/kernels/reduction.h"

namespace soybean {
namespace {

Tensor bias_gradient(Tensor dy, Signature signature) {
  return apply_loops("bias db", signature.any_float().type("db", ElementType::Float32), {dy},
                     [](const Tile& tile, Loops loops) {
                       return loops.column_sums(PlainSums(), grid_of(tile.inputs[0]), 1, tile.type);
                     })
      .front();
}

/// Along the dimension that is stored innermost.
class Bias final : public SingleStep, public FormedOp {
 public:
  Bias(Signature signature, Signature sums) : signature_(std::move(signature)), sums_(std::move(sums)) {
    signature_.in_place("y", "x").any_float().type("b", ElementType::Float32);
  }

  std::string name() const override { return "bias"; }
  Signature signature() const override { return signature_; }
  Form form() const override { return {signature_.inputs()[0].open ? Form::Kind::Other : Form::Kind::Add}; }
  std::optional<ChainStep> step(size_t input) const override {
    return input == 0 ? std::optional(ChainStep{ChainStep::Kind::Bias}) : std::nullopt;
  }

  Tensors gradient(const GradientArgs& args) const override {
    return {args.dy(), args.wants(1) ? bias_gradient(args.dy(), sums_) : Tensor()};
  }

 private:
  Signature signature_;
  Signature sums_;
};

Signature sums_by_channel() { return Signature("dy[...] -> db[c]").order(StorageOrder::ChannelsLast); }

}  // namespace

Tensor channel_sums(Tensor dy) {
  require_channels("channel_sums", dy);
  return bias_gradient(dy, sums_by_channel());
}

Tensor add_bias(Tensor x, Tensor b) {
  require_channels("bias", x);
  return apply_op<Bias>({x, b}, Signature("x[...], b[c] -> y[...]").order(StorageOrder::ChannelsLast),
                        sums_by_channel());
}

namespace ops {

Tensor add_last_bias(Tensor x, Tensor b) {
  const Indexed in{"x", ending_in("features", x)};
  const Indexed bias{"b", {"features"}};
  return apply_op<Bias>({x, b}, signature_of({in, bias}, {in.named("y")}),
                        signature_of({in.named("dy")}, {bias.named("db")}));
}

}  // namespace ops
}  // namespace soybean
