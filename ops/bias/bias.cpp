#include "ops/bias/bias.h"

#include "ops/bias/channel_factor_body.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/elementwise.h"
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
  Form form() const override { return signature_.inputs()[0].open ? Form{.dims = {1}} : Form{Form::Kind::Add}; }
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

class ChannelFactor final : public ElementwiseOp<ChannelFactor>, public FormedOp {
 public:
  static constexpr const char* kPerChannel = "[c]";
  static constexpr const char* kPerImage = "[n,c,i,j]";

  /// `indices` are the factor's.
  explicit ChannelFactor(std::string indices) : indices_(std::move(indices)) {}

  std::string name() const override { return "multiply"; }
  Form form() const override { return {.dims = {1}}; }
  Signature signature() const override {
    Signature signature =
        Signature("a[...], b" + indices_ + " -> y[...]").in_place("y", "a").order(StorageOrder::ChannelsLast);
    signature.any_float().type("b", ElementType::Float32);
    return indices_ == kPerImage ? signature.whole("i").whole("j") : signature;
  }
  static FactorBody body(const Tile& tile) {
    return {Divisor(tile.inputs[0].volume() / tile.inputs[1].volume()), tile.inputs[0].size(1)};
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [a, b] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(1)) {
      const Signature sums = Signature("dy[...], a[...] -> db" + indices_).type("db", ElementType::Float32).flops(2);
      gradients[1] =
          sum_channels({args.dy(), a}, "multiply db", sums, [](const Tile&) { return FactorGradientSums(); }).front();
    }
    if (args.wants(0)) gradients[0] = apply_op<ChannelFactor>({args.dy(), b}, indices_);
    return gradients;
  }

 private:
  std::string indices_;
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

Tensor multiply_channels(Tensor x, Tensor factor) {
  const Shape shape = factor.shape();
  if (shape.size() != 1 && (shape.size() != 4 || shape[2] * shape[3] != 1)) {
    throw InputError("multiply: its inputs have shapes {} and {}; one must have the other's, [c] or [n, c, 1, 1]",
                     to_string(x.shape()), to_string(shape));
  }
  return apply_op<ChannelFactor>({x, factor},
                                 shape.size() == 1 ? ChannelFactor::kPerChannel : ChannelFactor::kPerImage);
}

}  // namespace ops
}  // namespace soybean
